"""Finding a model's blocks, and what each is called with once those before it are pruned."""

import collections
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat import drop_forward_hooks
from ..model.replicas import Changes, Replica
from ..model.targets import Stack, Target, lineage, plain_modules
from ..sharding import Ranks
from ..training.calls import Call, copied_to, tensors_in

# The entries in a block whose memory matters more than the time to look for it.
WORTH_COLLECTING = 2**20


class Block(NamedTuple):
    module: nn.Module
    targets: list[Target]
    # Its stack, or else the block itself.
    chain: nn.Module


class Walk:
    """Goes through the blocks in the order of their calls. Only one is on `device` at a time.

    A finished block is not run again. It replays the outputs of the last finished block in its
    stack, which is all that the rest of a model needs of it. If a trial shows that a model needs
    more, as a U-Net does, the finished blocks do run.
    """

    def __init__(
        self, model: nn.Module, targets: list[Target], trial: Call, device: torch.device | None
    ) -> None:
        self.model, self.device, self.home = model, device, Ranks(model).device
        self.changes = Changes()
        counts, output = _count_calls(model, trial, self.home)
        self.blocks = _find_blocks(model, targets, counts)
        self.replays = self._can_replay(trial, output)

    def __call__(self, calls: list[Call]) -> Iterator[tuple[Block, list[Call]]]:
        """Each block, with its calls. Add to ``changes`` before asking for the next."""
        finished: dict[nn.Module, list[Any]] = {}
        forwards: dict[nn.Module, Callable[..., Any]] = {}
        replica, index = self._relaying(self.changes, forwards), 0

        def replay(chain: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return copied_to(finished[chain][index], self.home)

        for block in self.blocks:
            forwards[block.module], reached = _stop, []
            for index, call in enumerate(calls):  # noqa: B007 (replay reads it)
                try:
                    with torch.no_grad():
                        call.run(replica, self.home)
                except _Reached as stop:
                    args, kwargs = copied_to(stop.args, self.home)
                    reached.append(Call(args, kwargs, None, call.real))
            del forwards[block.module]
            yield block, reached
            if self.replays and len(reached) == len(calls) and block is not self.blocks[-1]:
                finished.pop(block.chain, None)
                finished[block.chain] = self._outputs(block.module, self.changes, reached)
                for module in _members_through(block):
                    forwards[module] = functools.partial(replay, block.chain)

    def whole(self, changes: Changes) -> nn.Module:
        """The model under `changes`, each block of which visits the device for its call."""
        return self._relaying(changes, {})

    def _relaying(
        self, changes: Changes, forwards: dict[nn.Module, Callable[..., Any]]
    ) -> nn.Module:
        """A replica whose blocks do what `forwards` says at the time, or else their own work."""

        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if module in forwards:
                return forwards[module](*args, **kwargs)
            return self._outputs(module, changes, [Call(args, kwargs, None, [])])[0]

        replica = Replica(self.model)
        for module in {module for block in self.blocks for module in _members_through(block)}:
            drop_forward_hooks(replica.twins[module])
            replica.twins[module].forward = functools.partial(forward, module)
        return replica.module

    @torch.no_grad()
    def _outputs(self, module: nn.Module, changes: Changes, calls: list[Call]) -> list[Any]:
        visitor, device = Replica(module, self.device, changes).module, self.device or self.home
        outputs = [copied_to(call.run(visitor, device), self.home) for call in calls]
        del visitor
        if device != self.home:
            free_replicas_of(module)
        return outputs

    def _can_replay(self, trial: Call, output: list[Tensor]) -> bool:
        """Whether each block gets the same inputs with replays as without."""
        expected: dict[nn.Module, list[Tensor]] = {}

        def note(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            expected[module] = _sketch((args, kwargs))
            return self._outputs(module, self.changes, [Call(args, kwargs, None, [])])[0]

        notes = {block.module: functools.partial(note, block.module) for block in self.blocks}
        with torch.no_grad():
            relayed = trial.run(self._relaying(self.changes, dict(notes)), self.home)
        # Loosely, since another device rounds in another way.
        pairs = zip(_sketch(relayed), output, strict=False)
        if not all(ours.allclose(theirs, rtol=0.05, atol=0) for ours, theirs in pairs):
            raise ValueError(
                "the model's blocks cannot run one at a time: they pass on more than their "
                "outputs, or draw random numbers in eval mode"
            )
        self.replays = True
        try:
            for block, reached in self([trial]):
                sketch = _sketch(reached[0][:2]) if reached else None
                torch.testing.assert_close(sketch, expected.get(block.module), rtol=1e-3, atol=0)
        except (AssertionError, RuntimeError, ValueError, TypeError, AttributeError, LookupError):
            return False
        return True


def free_replicas_of(block: nn.Module) -> None:
    """A masked module refers to itself, so it would keep its memory until the collector came by."""
    if sum(parameter.numel() for parameter in block.parameters()) >= WORTH_COLLECTING:
        gc.collect()


class _Reached(BaseException):
    """Ends a forward pass at a block, with its arguments. No model catches this by accident."""


def _stop(*args: Any, **kwargs: Any) -> None:
    raise _Reached(args, kwargs)


def _count_calls(
    model: nn.Module, trial: Call, device: torch.device
) -> tuple[dict[nn.Module, int], list[Tensor]]:
    """How often each module is called, in the order of their first calls; and the output."""
    replica, counts = Replica(model), collections.Counter[nn.Module]()
    for module, twin in replica.twins.items():
        twin.register_forward_pre_hook(lambda *_, module=module: counts.update([module]))
    with torch.no_grad():
        return counts, _sketch(trial.run(replica.module, device))


def _find_blocks(
    model: nn.Module, targets: list[Target], counts: dict[nn.Module, int]
) -> list[Block]:
    modules = plain_modules(model)
    lines = [lineage(modules, target) for target in targets]
    chosen = {line[_depth_of_block(line, counts)] for line in lines}
    blocks: dict[nn.Module, Block] = {}
    for target, line in zip(targets, lines, strict=True):
        depth, module = next((d, m) for d, m in enumerate(line) if m in chosen)
        chain = line[depth - 1] if depth and isinstance(line[depth - 1], Stack) else module
        blocks.setdefault(module, Block(module, [], chain)).targets.append(target)
    order = {module: place for place, module in enumerate(counts)}
    return sorted(blocks.values(), key=lambda block: order.get(block.module, len(order)))


def _depth_of_block(line: list[nn.Module], counts: dict[nn.Module, int]) -> int:
    """The outermost member of a stack, or else the layer. It must be called no more than once."""
    members = (
        depth
        for depth, module in enumerate(line[1:], 1)
        if isinstance(line[depth - 1], Stack) and not _is_mere_stack(module)
    )
    depth = next(members, len(line) - 1)
    while depth and (
        counts[line[depth]] > 1
        or isinstance(line[depth], nn.ModuleList | nn.ModuleDict)
        or isinstance(line[depth - 1], nn.MultiheadAttention)
    ):
        depth -= 1
    return depth


def _is_mere_stack(module: nn.Module) -> bool:
    """A stack of blocks is looked into. A convolution with its norm and activation is one block."""
    return isinstance(module, Stack) and any(list(member.children()) for member in module)


def _members_through(block: Block) -> list[nn.Module]:
    """The block, and what comes before it in its stack."""
    if block.chain is block.module:
        return [block.module]
    members = list(block.chain.children())
    return [m for m in members[: members.index(block.module) + 1] if type(m) is not nn.ModuleList]


def _sketch(tree: Any) -> list[Tensor]:
    """A few numbers that stand for some tensors, so that the trial need keep none."""
    sizes = (t.float().nan_to_num().abs().flatten() for t in tensors_in(tree))
    return [torch.stack([piece.mean() for piece in s.chunk(64)]) for s in sizes if len(s)]
