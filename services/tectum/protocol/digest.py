"""The one hash behind unit keys, block names and routing."""

from blake3 import blake3


def digest(*fields: bytes) -> bytes:
    """Each field carries its length, so that no two lists of fields run together alike."""
    hasher = blake3()
    for field in fields:
        hasher.update(len(field).to_bytes(8)).update(field)
    return hasher.digest()
