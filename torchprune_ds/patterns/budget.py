"""One count of kept units, shared by tensors that may have no parent module in common.

Each tensor stores its share and selects by itself, and the shares always sum to the budget.
Renewing them ranks all the scores together. It depends on nothing but the scores, so doing it too
often costs only time.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle
from torch.utils.module_tracker import ModuleTracker

from .. import kernels
from .._compat import inside_torch_func
from ..sharding import is_distributed, is_sharded, split_sharded

_tracker = ModuleTracker()
# Called at the first step and not on import, since it loads the compiler.
uncompiled = functools.cache(torch.compiler.disable)


class Member(Protocol):
    scores: nn.Parameter
    # Its share, as a buffer.
    keep: Any

    def was_stripped(self) -> bool: ...

    def release(self) -> None: ...


class Budget:
    """A copy has no members. Those that are copied with it join again, and bring their shares."""

    def __init__(self, keep: int, size: int) -> None:
        self._keep, self._size = keep, size
        # By their place in the ranking, which breaks ties.
        self.members: dict[int, Member] = {}
        self.loaded: set[int] = set()
        # The members that the current pass has yet to read, and the one that opened it.
        self._unread: set[int] = set()
        self._opener: int | None = None
        # Each takes off a hook, once the last member has left.
        self.closers = [_subscribe(self)]

    def __reduce__(self) -> tuple[type, tuple[int, int]]:
        return Budget, (self.keep, len(self.members))

    @property
    def keep(self) -> int:
        """The total. It follows the shares if members are gone, or a state dict gave them all."""
        if len(self.members) != self._size or len(self.loaded) == self._size:
            shares = [member.keep for member in self.members.values()]
            if not any(share.is_meta for share in shares):
                self._keep, self._size, self.loaded = sum(map(int, shares)), len(shares), set()
        return self._keep

    def resize(self, keep: int) -> None:
        self._keep = keep
        self.renew()

    def renew(self, communicate: bool = True) -> None:
        """Sharded scores keep their shares unless the ranks may `communicate`."""
        self.end_pass()
        for member in [member for member in self.members.values() if member.was_stripped()]:
            member.release()
        members = [self.members[place] for place in sorted(self.members)]
        scores = [member.scores for member in members]
        sharded = is_distributed() and any(map(is_sharded, scores))
        if not scores or any(s.is_meta for s in scores) or (sharded and not communicate):
            return
        keep, self.loaded = self.keep, set()
        counts = split_sharded(scores, keep) if sharded else kernels.split(scores, keep, False)
        transformed, compiled = inside_torch_func(), torch.compiler.is_compiling()
        for member, count in zip(members, counts.unbind(), strict=True):
            # A transform cannot write to a tensor from outside, and a graph may need the old one.
            if transformed or (compiled and torch.is_grad_enabled()):
                share = count.to(member.keep.device, copy=True)
                member.keep = uncompiled(torch.func.debug_unwrap)(share) if transformed else share
            else:
                (member.keep if compiled else member.keep.data).copy_(count)

    def begin_pass(self, communicate: bool = True) -> None:
        self.renew(communicate)
        if not torch.compiler.is_compiling():
            self._unread, self._opener = set(self.members), None

    def before_read(self, place: int) -> bool:
        """Whether this read opens a pass over the members, which begins with renewed shares.

        Any member can open one. It ends when it has read them all or comes round to that member,
        and at anything after which the scores may change: see the callers of `end_pass`.
        """
        if torch.compiler.is_compiling() or _tracker.is_bw:
            return False
        if not self._unread or place == self._opener:
            self.begin_pass(communicate=False)
        opens = self._opener is None
        self._opener = place if opens else self._opener
        self._unread.discard(place)
        return opens

    def end_pass(self, _grad: Tensor | None = None) -> None:
        self._unread = set()

    def leave(self, place: int) -> None:
        del self.members[place]
        self._unread.discard(place)
        self.loaded.discard(place)
        for close in () if self.members else self.closers:
            close()


# Compiled or sharded layers that run outside their model can be renewed only after optimizer steps.
# Budgets are in order of creation, because every rank must communicate in the same order.
_budgets: dict[int, weakref.ref[Budget]] = {}
_hooks: list[RemovableHandle] = []


def _subscribe(budget: Budget) -> Callable[[], None]:
    """One hook on all optimizers lasts as long as any budget does. Returns what ends this one."""
    _budgets[id(budget)] = weakref.ref(budget)
    if not _hooks:
        _hooks.append(register_optimizer_step_post_hook(lambda o, *_: uncompiled(_after_step)(o)))
    return weakref.finalize(budget, _unsubscribe, id(budget))


def _unsubscribe(key: int) -> None:
    del _budgets[key]
    if not _budgets:
        _hooks.pop().remove()


def _after_step(optimizer: torch.optim.Optimizer) -> None:
    stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
    for budget in (reference() for reference in _budgets.copy().values()):
        if budget and any(id(member.scores) in stepped for member in budget.members.values()):
            budget.renew()
