"""How many entries a comparison method keeps, in all and in each layer."""

import math
from collections.abc import Mapping

from ..model.targets import Target
from ..patterns.amounts import Amount, kept_count


def sizes_of(targets: list[Target]) -> dict[str, int]:
    return {target.name: target.site.weight.numel() for target in targets}


def total_kept(targets: list[Target], amount: Amount) -> int:
    return kept_count(amount, sum(sizes_of(targets).values()))


def even_budgets(targets: list[Target], amount: Amount) -> dict[str, int]:
    """The same density in every tensor, rounded so that the total is exact."""
    return layer_budgets(sizes_of(targets), sizes_of(targets), total_kept(targets, amount))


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


def check_fraction(**fractions: float) -> None:
    for name, fraction in fractions.items():
        if not 0 <= fraction <= 1:
            raise ValueError(f"{name} must lie between 0 and 1, got {fraction!r}")


def cubic_density(progress: float, final: float, warmup: float) -> float:
    """Dense for the fraction `warmup` of training, `final` for the last twice that."""
    done = min(max((progress - warmup) / (1 - 3 * warmup), 0), 1)
    return final + (1 - final) * (1 - done) ** 3
