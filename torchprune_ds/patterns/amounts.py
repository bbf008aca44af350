"""How many entries to keep: amounts, and their division between layers."""

import math
import numbers
from collections.abc import Mapping

Amount = int | float


def kept_count(amount: Amount, size: int, where: str = " selected") -> int:
    """What remains of `size` entries. A float removes a fraction, rounded as torch does."""
    if isinstance(amount, bool) or not isinstance(amount, numbers.Real):
        raise TypeError(f"amount must be a float (a fraction) or an int (a count), got {amount!r}")
    if isinstance(amount, numbers.Integral):
        if not 0 <= amount <= size:
            raise ValueError(f"amount={amount} must lie between 0 and the {size} entries{where}")
        return size - int(amount)
    if not 0 <= amount <= 1:
        raise ValueError(f"amount={amount} is the fraction removed and must lie between 0 and 1")
    return size - round(float(amount) * size)


def check_positive(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and (not isinstance(count, numbers.Integral) or count < 1):
            raise ValueError(f"{name} must be a positive integer, got {count!r}")


def check_fraction(**fractions: float) -> None:
    for name, fraction in fractions.items():
        if not 0 <= fraction <= 1:
            raise ValueError(f"{name} must lie between 0 and 1, got {fraction!r}")


def layer_budgets(
    sizes: Mapping[str, int], shares: Mapping[str, float], keep: int
) -> dict[str, int]:
    """Counts that sum to `keep`, in proportion to `shares`. A full layer passes its excess on."""
    counts: dict[str, int] = {}
    while True:
        open_shares = {name: share for name, share in shares.items() if name not in counts}
        left, total = keep - sum(counts.values()), sum(open_shares.values())
        ideal = {name: left * share / (total or 1) for name, share in open_shares.items()}
        full = {name: sizes[name] for name in ideal if ideal[name] >= sizes[name]}
        if not full:
            break
        counts.update(full)
    counts.update({name: math.floor(count) for name, count in ideal.items()})
    for name in sorted(ideal, key=lambda name: -(ideal[name] % 1))[: keep - sum(counts.values())]:
        counts[name] += 1
    return {name: counts[name] for name in sizes}
