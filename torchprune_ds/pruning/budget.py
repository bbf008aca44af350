"""One count of kept entries, shared by tensors that may have no parent module in common.

Each tensor stores its own count and selects by itself, and the counts always sum to the budget.
Dealing ranks all the scores together to renew the counts. It depends on nothing but the scores,
so dealing again changes nothing.
"""

from typing import Any

import torch
from torch import Tensor

from .. import kernels
from ..sharding import is_sharded, split_sharded_top_k
from ..torch_internals import copy_each, is_plain_eager, metadata_guard, outside_transforms
from . import optimizer_steps


class Budget:
    """Keeps the ``keep`` buffers of `members` equal to their shares of one global top-k."""

    def __init__(self, members: list[Any], keep: int) -> None:
        self.__setstate__({"members": members, "keep": keep})
        for member in members:
            member.join(self)
        self.deal()

    def __getstate__(self) -> dict[str, Any]:
        return {"members": self.members, "keep": self.keep}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.members: list[Any] = state["members"]
        self.keep: int = state["keep"]
        self.leader: Any = None
        self.checked, self.sharded = metadata_guard(), False
        optimizer_steps.subscribe(self)

    def deal(self, communicate: bool = True) -> None:
        """Sharded scores keep their counts unless the ranks may `communicate`."""
        for member in [member for member in self.members if member.was_stripped()]:
            member.release()
        scores = [member.scores for member in self.members]
        shares = [member.keep for member in self.members]
        if not is_plain_eager():
            with outside_transforms(scores + shares) as plain:
                self._deal(plain[: len(scores)], plain[len(scores) :], communicate)
        else:
            self._deal(scores, shares, communicate)

    def _deal(self, scores: list[Tensor], shares: list[Tensor], communicate: bool) -> None:
        if not self.checked(*scores):
            if not scores or any(tensor.is_meta for tensor in scores):
                return
            if any(s.shape != m.shape for s, m in zip(scores, self.members, strict=True)):
                raise RuntimeError(
                    "a global amount cannot rank scores that vmap has batched, or that changed "
                    "shape; use double_score without an amount, or edge_popup"
                )
            self.sharded, self.checked = any(map(is_sharded, scores)), metadata_guard(*scores)
        if self.sharded and not communicate:
            return
        if self.sharded:
            with torch.no_grad():
                counts = split_sharded_top_k(scores, self.keep)
        else:
            counts = kernels.split_top_k(scores, self.keep, False)
        # Through `data`, since a backward pass may be waiting on the same count.
        copy_each([share.data for share in shares], counts.unbind())

    def starts_pass(self, member: Any) -> bool:
        """Deal if reading `member` begins a forward pass, so that no edit of a score is missed.

        The first tensor read after a backward pass is taken to be the first of every pass.
        """
        if torch.compiler.is_compiling() or not (self.leader is None or self.leader is member):
            return False
        self.leader = member
        self.deal(communicate=False)
        return True

    def end_pass(self, _grad: Tensor) -> None:
        self.leader = None

    def after_step(self, stepped: set[int]) -> None:
        """Compiled and sharded models cannot deal inside their forward pass, and rely on this."""
        if any(id(member.scores) in stepped for member in self.members):
            self.deal()

    def leave(self, member: Any) -> None:
        """A removed tensor takes its share with it."""
        self.members.remove(member)
        self.keep -= int(member.keep)
        self.leader, self.checked = None, metadata_guard()
