"""Whole-number rounding. The kernels import nothing from `tectum`, so they have their own."""


def round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple


def padding_to(value: int, multiple: int) -> int:
    """How much `round_up` adds."""
    return round_up(value, multiple) - value
