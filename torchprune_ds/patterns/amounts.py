"""How many entries to keep: amounts as users give them."""

import numbers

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


def kept_units(amount: Amount, units: int, unit_size: int, where: str = "") -> int:
    """A fraction is rounded to whole units. A count is of entries, and must fill whole ones."""
    if not isinstance(amount, numbers.Integral):
        return kept_count(amount, units, where)
    kept, rest = divmod(kept_count(amount, units * unit_size, where), unit_size)
    if rest:
        raise ValueError(
            f"amount={amount}{where} is not a multiple of a block's {unit_size} entries"
        )
    return kept


def check_positive(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and (not isinstance(count, numbers.Integral) or count < 1):
            raise ValueError(f"{name} must be a positive integer, got {count!r}")
