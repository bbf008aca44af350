"""Data, models and studies: what the command line runs."""

from ..architectures import build_model, mlp
from .comparison import compare
from .data import Splits, TensorBatches, load_images

__all__ = ["Splits", "TensorBatches", "build_model", "compare", "load_images", "mlp"]
