"""Whole-number rounding. The kernels import nothing from `tectum`, so they have their own."""


def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def padding_to(value: int, multiple: int) -> int:
    """How much `round_up` adds."""
    return round_up(value, multiple) - value
