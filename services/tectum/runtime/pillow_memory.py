"""How Pillow allocates images."""

import contextlib
from collections.abc import Iterator
from typing import Any

from PIL import Image

_core: Any = Image.core  # type: ignore[attr-defined]


def allocate_in_one_piece() -> None:
    """Only then can Pillow lend an image's memory, or keep all of it for the next image."""
    _core.set_block_size(2**30)


def keep_freed_image(should_keep: bool) -> None:
    """Whether the memory of one freed image waits for the next, which resizes it to fit."""
    _core.set_blocks_max(int(should_keep))


@contextlib.contextmanager
def sparing_kept_image() -> Iterator[None]:
    """For tiny images, which would shrink the memory that a photo has left, or take its place."""
    _core.set_use_block_allocator(1)
    try:
        yield
    finally:
        _core.set_use_block_allocator(0)
