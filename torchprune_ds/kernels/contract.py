"""What every implementation of the kernels does.

Magnitudes are ranked unless `signed`. Among equals the earlier tensor wins, then the lower flat
index. Scores are float32 or float64, and a non-finite one is an error. Results agree bit for bit,
except that ``update_scores`` may round differently.

A *selection* is two rows of packed bits, end to end. The first flags the kept entries, and the
second those whose gradient changes sign. Bits are in flat order or, with `channels_last`, in the
order in which that memory format stores the entries.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

# As a tensor, a count need not be read from its device, and recompiles nothing when it changes.
Count = Tensor | int

NOT_FINITE = "scores must be finite, but one is NaN or infinite; check the loss and learning rate"
# Added to every variance, so that none decays to zero or into the slow denormal range.
VARIANCE_FLOOR = 1e-30


class ScoreStep(NamedTuple):
    rate: float
    momentum: float
    variance_decay: float
    pull: float
    centre: float


class Damping(NamedTuple):
    """Each row of G = dL/d(W ⊙ H) loses the fraction `shrink` of its part along each of `basis`.

    G is recovered from dL/dS by dividing by `weight`, whose squares count as `floor` at least.
    """

    weight: Tensor
    floor: float
    basis: Tensor
    shrink: Tensor
    # If given, gains ``basis @ G.T @ G``.
    products: Tensor | None


class Kernels(Protocol):
    def select(
        self,
        scores: Tensor,
        competitors: Tensor | None,
        keep: Count,
        signed: bool,
        channels_last: bool,
    ) -> Tensor:
        """The selection of the scores among the `keep` largest of scores and competitors."""

    def select_in_groups(
        self, scores: Tensor, keep: int, size: int, axis: int, channels_last: bool
    ) -> Tensor:
        """The selection of the `keep` largest among each `size` consecutive scores along `axis`."""

    def split(self, scores: Sequence[Tensor], keep: int, signed: bool) -> Tensor:
        """How many of the `keep` largest entries of several tensors lie in each."""

    def apply(self, values: Tensor, bits: Tensor, channels_last: bool) -> Tensor:
        """`values` in their own layout, with +0 where the first row of `bits` is not set."""

    def score_gradient(
        self, grad: Tensor, weight: Tensor, selection: Tensor, channels_last: bool
    ) -> Tensor:
        """``grad * weight * sign(scores)`` in float32, laid out as the bits are. sign(0) is +1."""

    def update_scores(
        self,
        scores: Tensor,
        grad: Tensor,
        average: Tensor | None,
        variance: Tensor,
        step: ScoreStep,
        damping: Damping | None,
    ) -> None:
        """An Adam step on ``|S|``. The leading axes, which `variance` has too, count the rows.

        Without an `average` there is no momentum.
        """
