"""Resized pixels, kept by their hash until an encoder asks for them.

A long video has more pixels than memory should hold, and decoding it a second time would double its
cost. So what is pushed out of memory before any encoder has asked for it goes to a file.
"""

import logging
import os
import tempfile
import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import IO

import numpy as np

from tectum.protocol.plan import Pixels

logger = logging.getLogger(__name__)

_MAX_SPILLED_UNITS = 2**16


@dataclass(slots=True)
class _HeldPixels:
    pixels: Pixels
    was_read: bool = False


class PixelStore:
    """Any thread may use it."""

    def __init__(self, memory_bytes: int, spill_bytes: int) -> None:
        self.spill = SpillFile(spill_bytes)
        self._capacity = memory_bytes
        self._used = 0
        self._held: OrderedDict[bytes, _HeldPixels] = OrderedDict()  # Least recently used first.
        self._lock = threading.Lock()

    def get(self, pixel_hash: bytes) -> Pixels | None:
        """From memory only, so it never blocks."""
        with self._lock:
            held = self._held.get(pixel_hash)
            if held is None:
                return None
            self._held.move_to_end(pixel_hash)
            held.was_read = True
            return held.pixels

    def discard(self, pixel_hash: bytes) -> None:
        with self._lock:
            if held := self._held.pop(pixel_hash, None):
                self._used -= held.pixels.rgb.nbytes

    def put(self, pixel_hash: bytes, pixels: Pixels) -> None:
        """It may write to the disk."""
        evicted = []
        with self._lock:
            if earlier := self._held.pop(pixel_hash, None):
                self._used -= earlier.pixels.rgb.nbytes
            self._held[pixel_hash] = _HeldPixels(pixels)
            self._used += pixels.rgb.nbytes
            while self._used > self._capacity:
                evicted.append(self._held.popitem(last=False))
                self._used -= evicted[-1][1].pixels.rgb.nbytes
        for evicted_hash, held in evicted:
            if not held.was_read:
                self.spill.put(evicted_hash, held.pixels)


@dataclass(frozen=True, slots=True)
class _SpilledPixels:
    position: int  # Counting all the laps of the ring.
    shape: tuple[int, ...]
    layout: tuple[int, ...]


class SpillFile:
    """A ring in a temporary file that has no name, so it goes when the process does."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._file: IO[bytes] | None = None
        self._end = 0
        self._spilled: OrderedDict[bytes, _SpilledPixels] = OrderedDict()  # Oldest first.
        self._lock = threading.Lock()
        self._has_warned = False

    def get(self, pixel_hash: bytes) -> Pixels | None:
        with self._lock:
            spilled = self._spilled.get(pixel_hash)
            if spilled is None or self._file is None:
                return None
            rgb = np.empty(spilled.shape, np.uint8)
            read = os.preadv(self._file.fileno(), [rgb.data], spilled.position % self._capacity)
        return Pixels(rgb, spilled.layout) if read == rgb.nbytes else None

    def put(self, pixel_hash: bytes, pixels: Pixels) -> None:
        """Losing them costs only time, so a full or read-only disk is no error."""
        rgb = np.ascontiguousarray(pixels.rgb)
        if rgb.nbytes > self._capacity:
            return
        with self._lock:
            position = self._make_room(rgb.nbytes)
            try:
                self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                written = os.pwrite(self._file.fileno(), rgb.data, position % self._capacity)
            except OSError as error:
                if not self._has_warned:
                    logger.warning("long videos will be decoded twice: %s (TMPDIR)", error)
                self._has_warned = True
                return
            if written == rgb.nbytes:
                self._spilled.pop(pixel_hash, None)
                self._spilled[pixel_hash] = _SpilledPixels(position, rgb.shape, pixels.layout)

    def _make_room(self, nbytes: int) -> int:
        """The position for so many bytes. Whatever they will overwrite is forgotten."""
        left_in_lap = self._capacity - self._end % self._capacity
        position = self._end if nbytes <= left_in_lap else self._end + left_in_lap
        self._end = position + nbytes
        while oldest := next(iter(self._spilled.values()), None):
            is_overwritten = oldest.position < self._end - self._capacity
            if not is_overwritten and len(self._spilled) < _MAX_SPILLED_UNITS:
                break
            self._spilled.popitem(last=False)
        return position
