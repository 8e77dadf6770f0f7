"""Whole-number arithmetic that Python has no name for."""


def ceil_div(dividend: int, divisor: int) -> int:
    """The quotient, rounded up. vLLM and Triton call it `cdiv`."""
    return (dividend + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
