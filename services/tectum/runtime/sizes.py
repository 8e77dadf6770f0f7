"""Sizes in bytes, to and from the way that people write them."""

import math
import re
from decimal import Decimal

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def parse_bytes(text: str) -> int:
    # pydantic's ByteSize will not do. It refuses Kubernetes' 1Mi, reads 1,5GB as one byte, and
    # multiplies in floating point, which makes 8.2MB one byte short.
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]i?|)b?", text.lower())
    count = int(Decimal(match[1]) * _UNITS[match[2]]) if match else 0
    if not 0 < count < 2**63:
        raise ValueError("expected a positive size such as 1048576 or 1MiB")
    return count


def format_bytes(count: int) -> str:
    """A short spelling that `parse_bytes` reads back, rounded up."""
    for unit, size in [("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)]:
        if count >= size:
            return f"{math.ceil(count / size * 10) / 10:g}{unit}"
    return str(count)
