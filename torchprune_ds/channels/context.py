"""What the rule for an operator is given, and what it leaves on record."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..model.targets import join
from .labels import Ids, Labels, Value

OUTPUT = "they are the model's output"


@dataclass
class Record:
    labels: Labels = field(default_factory=Labels)
    # Every parameter and buffer that the graph uses.
    stored: dict[str, Value] = field(default_factory=dict)
    # A matrix's inputs. Zeros there silence a channel, whatever the layers before it do.
    readers: list[tuple[str, Ids]] = field(default_factory=list)
    # A matrix's outputs.
    writers: list[tuple[str, Ids]] = field(default_factory=list)
    # Pieces that are cut out of an axis. What lies in different ones is not interchangeable.
    pieces: list[Ids] = field(default_factory=list)
    heads: list[Ids] = field(default_factory=list)
    # By "path.attribute", the axis whose size a module keeps as a number.
    sizes: dict[str, Ids] = field(default_factory=dict)
    # Multiply-adds, the axes to which they are proportional, and their weight if there is one.
    work: list[tuple[int, list[Ids | None], str | None]] = field(default_factory=list)

    def note_size(
        self, module: nn.Module, path: str, ids: Ids | None, names: Iterable[str], is_certain: bool
    ) -> None:
        """Those of `names` that hold the size of `ids` follow it. Certainty overrides a guess."""
        for name in names:
            size, key = vars(module).get(name), join(path, name)
            if ids is not None and type(size) is int and size == len(ids):
                self.sizes[key] = ids if is_certain else self.sizes.get(key, ids)


@dataclass
class Op:
    """One call in the graph."""

    record: Record
    modules: dict[str, nn.Module]
    name: str
    target: Any
    # By the names in the operator's schema, defaults included.
    args: dict[str, Any]
    # The shape of each result.
    shapes: list[tuple[int, ...]]
    # Of the module whose forward made the call.
    path: str

    @property
    def first(self) -> Value:
        return next(iter(self.args.values()))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shapes[0]

    @property
    def reason(self) -> str:
        return f"{self.name} in {self.path or 'the model'} needs all of them"

    def operands(self) -> list[Value]:
        nested = (arg if isinstance(arg, list) else [arg] for arg in self.args.values())
        return [value for values in nested for value in values if isinstance(value, Value)]

    def pin(self, *axes: Ids | None) -> None:
        self.record.labels.pin(self.reason, *axes)

    def join(self, *axes: Ids | None) -> Ids | None:
        return self.record.labels.join(self.reason, *axes)

    def result(self, axes: Iterable[Ids | None], parameter: str | None = None) -> Value:
        return Value(self.shape, tuple(axes), parameter)

    def note_size(self, ids: Ids | None, *names: str, owner: Value | None = None) -> None:
        """Attributes of the calling module must follow `ids`, or those of the weight's `owner`."""
        weight = None if owner is None else owner.parameter
        path = self.path if weight is None else weight.rpartition(".")[0]
        self.record.note_size(self.modules[path], path, ids, names, is_certain=weight is not None)
