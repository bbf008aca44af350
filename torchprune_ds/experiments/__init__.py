"""Data, models and studies: what the command line runs."""

from .comparison import compare
from .data import Splits, TensorBatches, load_images
from .models import build_model, mlp

__all__ = ["Splits", "TensorBatches", "build_model", "compare", "load_images", "mlp"]
