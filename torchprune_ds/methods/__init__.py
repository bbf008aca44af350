"""The methods that double scoring is compared with, behind one signature.

``method(model, batches, loss_fn, amount, *, include=None, exclude=None, ...)`` returns boolean
masks by parameter name and leaves `model` as it was. Those that train take ``epochs``, pass any
other keyword on to :func:`torchprune_ds.fit`, and return a :class:`Found`.
"""

from .double_scoring import double_score
from .grasp import grasp
from .imp import imp
from .movement import movement
from .popup import edge_popup
from .rigl import rigl
from .set import set_
from .shared import Found
from .snip import snip
from .sparsegpt import sparsegpt
from .synflow import synflow
from .uniform import random
from .wanda import wanda

__all__ = [
    "Found",
    "double_score",
    "edge_popup",
    "grasp",
    "imp",
    "movement",
    "random",
    "rigl",
    "set_",
    "snip",
    "sparsegpt",
    "synflow",
    "wanda",
]
