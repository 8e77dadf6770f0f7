"""What this process may use. In a container that is less than the machine has."""

import contextlib
import ctypes
import gc
import math
import os
import platform
import resource
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUP = Path("/proc/self/cgroup")
# The parameters of mallopt, as glibc's malloc.h numbers them.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3


def usable_cores(root: Path = _CGROUP_ROOT, membership: Path = _OWN_CGROUP) -> int:
    """The smaller of the affinity mask and the cgroup's CPU quota, rounded up."""
    if sys.platform == "linux":
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    quotas = [_words(group / "cpu.max") for group in _groups(root, membership)]
    quotas.append(_words(root / "cpu/cpu.cfs_quota_us") + _words(root / "cpu/cpu.cfs_period_us"))
    for quota in quotas:
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores


def usable_memory(root: Path = _CGROUP_ROOT, membership: Path = _OWN_CGROUP) -> int:
    """The smaller of the machine's memory and the cgroup's limit, in bytes."""
    files = [group / "memory.max" for group in _groups(root, membership)]
    files.append(root / "memory/memory.limit_in_bytes")
    limits = [int(word) for file in files for word in _words(file) if word.isdigit()]
    return min([psutil.virtual_memory().total, *limits])


def raise_descriptor_limit() -> int:
    """Take all the open files that the system allows, and return their number."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS allows less than it says.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def keep_freed_memory() -> None:
    """Stop glibc from unmapping each layer's activations, only to fault them in again."""
    _set_malloc_thresholds(mmap=32 * 2**20, trim=128 * 2**20)
    # A thread's memory is in heaps of 64 MiB. An empty one is unmapped whatever the threshold,
    # unless it is needed as padding.
    _mallopt(_M_TOP_PAD, 64 * 2**20)


def keep_freed_files() -> None:
    """Leave the few copies of a photo's file on glibc's heap, until `release_freed_memory`."""
    _set_malloc_thresholds(mmap=16 * 2**20, trim=32 * 2**20)


def map_large_buffers() -> None:
    """Let a large buffer grow without being copied, and go back to the system when it is freed.

    By default, glibc learns to keep buffers of up to 32 MiB on its heap. A body that grows there as
    it arrives leaves its earlier copies behind.
    """
    _set_malloc_thresholds(mmap=4 * 2**20, trim=8 * 2**20)


def settle_memory() -> None:
    """After loading: give back its scratch space, and spare what is left from garbage collection.

    A full collection would otherwise walk all of torch's objects, in the middle of a step.
    """
    gc.collect()
    gc.freeze()
    release_freed_memory()


def release_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _set_malloc_thresholds(*, mmap: int, trim: int) -> None:
    _mallopt(_M_MMAP_THRESHOLD, mmap)
    _mallopt(_M_TRIM_THRESHOLD, trim)


def _mallopt(parameter: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(parameter, value)


def _groups(root: Path, membership: Path) -> Iterator[Path]:
    """This process's version 2 cgroup and its ancestors, any of which may set a limit."""
    yield root
    for line in _words(membership):
        if line.startswith("0::/"):
            own = PurePosixPath(line.removeprefix("0::/"))
            yield from (root / group for group in (own, *own.parents))


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []
