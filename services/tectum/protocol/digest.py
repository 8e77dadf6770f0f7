"""The one hash behind unit keys, block names and routing."""

import hashlib
from collections.abc import Callable
from typing import Any


def digest(*fields: bytes, using: Callable[[], Any] = hashlib.sha256) -> bytes:
    """Each field carries its length, so that no two lists of fields run together alike.

    The default needs no library, so the engine runs with torch alone. Media use a faster hash.
    """
    hasher = using()
    for field in fields:
        hasher.update(len(field).to_bytes(8))
        hasher.update(field)
    return bytes(hasher.digest())
