"""Double-score pruning for PyTorch: frozen weights, a learned mask, no density to pick."""

import importlib
from types import ModuleType

from . import methods
from .compression.api import Report, compress
from .deploy.shrinking import shrink
from .deploy.sparse import to_sparse
from .interop.prune import DoubleScorePruning
from .interop.search import Search
from .kernels import use_kernels
from .model.export import baked_state_dict, masks, score_parameters
from .model.removal import remove, to_prune
from .model.summary import Summary, summary
from .model.weights import init_weights
from .optim.optimizer import make_optimizer
from .patterns.selection import double_score_mask, scores_for_mask, top_k_mask
from .scoring import apply_masks, double_score, edge_popup, global_unstructured
from .ticket import TicketError, from_ticket, load_ticket, read_ticket, save_ticket, unload_ticket
from .training.evaluation import Metrics, evaluate
from .training.loop import fit
from .training.state import History, Hook, State

__version__ = "0.1.0"

__all__ = [
    "DoubleScorePruning",
    "History",
    "Hook",
    "Metrics",
    "Report",
    "Search",
    "State",
    "Summary",
    "TicketError",
    "apply_masks",
    "baked_state_dict",
    "compress",
    "double_score",
    "double_score_mask",
    "edge_popup",
    "evaluate",
    "fit",
    "from_ticket",
    "global_unstructured",
    "init_weights",
    "load_ticket",
    "make_optimizer",
    "masks",
    "methods",
    "read_ticket",
    "remove",
    "save_ticket",
    "score_parameters",
    "scores_for_mask",
    "shrink",
    "summary",
    "to_prune",
    "to_sparse",
    "top_k_mask",
    "unload_ticket",
    "use_kernels",
]


def __getattr__(name: str) -> ModuleType:
    # These need an extra or are slow to import, so they load on first use.
    if name in ("experiments", "plots", "testing"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
