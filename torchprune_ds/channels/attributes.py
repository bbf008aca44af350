"""Which of a module's numbers may be the sizes by which it reshapes its tensors.

These are guesses from names. A trial shows whether they hold, and a wrong one costs only that
module's chance to shrink.
"""

import inspect
import re

from torch import nn

HEAD_COUNT = re.compile(r"(num_|n_)?\w*heads?")
NOT_A_WIDTH = re.compile(r"(?<!all_)head|group|idx|index|kernel|stride|window|patch|layer")
# Unlike "embed_dim", these never mean the width of the residual stream.
INNER_WIDTHS = {"all_head_size", "attn_dim", "inner_dim", "split_size", "intermediate_size"}


def head_counts(module: nn.Module) -> dict[str, int]:
    numbers = {name: value for name, value in vars(module).items() if type(value) is int}
    return {
        name: value
        for name, value in numbers.items()
        if HEAD_COUNT.fullmatch(name) and not re.search("per_|dim|size", name)
    }


def width_names(module: nn.Module) -> list[str]:
    used = INNER_WIDTHS | _names_in_methods(type(module))
    return [name for name in vars(module) if name in used and not NOT_A_WIDTH.search(name)]


def _names_in_methods(kind: type) -> set[str]:
    classes = (cls for cls in kind.__mro__ if cls not in nn.Module.__mro__)
    methods = (m for cls in classes for name, m in vars(cls).items() if name != "__init__")
    functions = (inspect.unwrap(method) for method in methods if inspect.isfunction(method))
    return {name for function in functions for name in function.__code__.co_names}
