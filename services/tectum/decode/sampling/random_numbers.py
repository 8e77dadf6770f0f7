"""Random numbers that depend only on seed, choice and position, so a resumed request draws them
again, on any pod of any release."""

from collections.abc import Sequence
from hashlib import sha256

import numpy as np
from numpy.typing import NDArray

_FIELD_LENGTH = (8).to_bytes(8)


def stream_key(seed: int, choice: int) -> bytes:
    """What is hashed before a position. As in `digest`, each field comes after its length."""
    return _FIELD_LENGTH.join([b"", seed.to_bytes(8), choice.to_bytes(8), b""])


def uniforms(keys: Sequence[bytes], positions: Sequence[int]) -> NDArray[np.float64]:
    """A number in [0, 1) for each stream, at its position."""
    pairs = zip(keys, positions, strict=True)
    digests = b"".join([sha256(key + position.to_bytes(8)).digest() for key, position in pairs])
    bits = np.frombuffer(digests, ">u8")[::4] >> 11  # A double has 53 bits of precision.
    return np.asarray(bits / 2**53, np.float64)
