"""Large read-only arrays of bytes that pass between processes as a file descriptor, uncopied.

Touching a page for the first time costs more than copying it. A file in memory is filled without
page faults, and both processes then map the same pages.
"""

import errno
import math
import mmap
import os
import weakref
from collections.abc import Iterable
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

M = TypeVar("M", bound=mmap.mmap)

# Each array holds a descriptor open, so this also bounds the descriptors that a cache can hold.
MIN_SHARED_BYTES = 4 * 2**20


class _OwnFile(mmap.mmap):
    descriptor: int
    # A worker's memory limit counts only private mappings. This one is as large, and is untouched.
    counted: mmap.mmap


def is_worth_sharing(shape: tuple[int, ...]) -> bool:
    return hasattr(os, "memfd_create") and math.prod(shape) >= MIN_SHARED_BYTES


def shared_array(shape: tuple[int, ...], pieces: Iterable[NDArray[np.uint8]]) -> NDArray[np.uint8]:
    """The pieces' bytes, one after another. Each is copied before the next is asked for."""
    try:
        counted = mmap.mmap(-1, math.prod(shape), mmap.MAP_PRIVATE)
        with os.fdopen(os.memfd_create("tectum-pixels"), "wb") as file:
            for piece in pieces:
                file.write(piece.data)
            file.flush()
            memory = _map(_OwnFile, file.fileno())
            memory.descriptor, memory.counted = os.dup(file.fileno()), counted
    except OSError as error:
        if error.errno in (errno.ENOMEM, errno.ENOSPC):
            raise MemoryError from error
        raise
    weakref.finalize(memory, os.close, memory.descriptor)
    return np.ndarray(shape, np.uint8, memory)


def descriptor_of(array: object) -> int | None:
    """Of the file that holds exactly this array's bytes, if `shared_array` made one."""
    if not isinstance(array, np.ndarray) or not array.flags.c_contiguous:
        return None
    memory: object = array
    while isinstance(memory, np.ndarray):
        memory = memory.base
    if isinstance(memory, _OwnFile) and len(memory) == array.nbytes:
        return memory.descriptor
    return None


def map_received(descriptor: int) -> mmap.mmap:
    """The bytes behind a descriptor that another process sent. It closes the descriptor."""
    try:
        return _map(mmap.mmap, descriptor)
    finally:
        os.close(descriptor)


def _map(kind: type[M], descriptor: int) -> M:
    return kind(descriptor, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)
