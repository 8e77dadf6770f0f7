"""Lets a worker decode a photo into the memory that its last photo took.

Faulting in fresh pages costs half as much as decoding into them, and in a virtual machine it can
cost several times more. Pillow can keep a freed image's memory for the next image,
and glibc that of the file.
"""

import sys

import psutil

from tectum.runtime.host import keep_freed_files, release_freed_memory
from tectum.runtime.pillow_memory import keep_freed_image


class KeptMemory:
    def __init__(self) -> None:
        self.is_keeping = False
        self._bytes_at_start = 0

    def start(self) -> None:
        if not self.is_keeping:
            self.is_keeping, self._bytes_at_start = True, _data_bytes()
            keep_freed_image(True)
            keep_freed_files()

    def release(self) -> None:
        self.is_keeping = False
        keep_freed_image(False)
        release_freed_memory()

    @property
    def nbytes(self) -> int:
        """Pillow does not tell, so this is all that the process has grown by since `start`."""
        return max(0, _data_bytes() - self._bytes_at_start) if self.is_keeping else 0


def _data_bytes() -> int:
    memory = psutil.Process().memory_info()
    return memory.data if sys.platform == "linux" else memory.rss
