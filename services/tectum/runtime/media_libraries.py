"""Imports the large library of a kind of file when the first such file arrives.

A server that gets no video, HEIC or PDF then starts sooner, and runs without their libraries.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tectum.runtime.errors import InvalidRequest


@contextmanager
def importing(package: str, purpose: str) -> Iterator[None]:
    """Around the import. `package` is the library's name for pip."""
    try:
        with _memory_limit_lifted():
            yield
    except ModuleNotFoundError:
        raise InvalidRequest(
            f"{purpose} needs the Python package {package}, which is not installed"
        ) from None


@contextmanager
def _memory_limit_lifted() -> Iterator[None]:
    """A worker limits each job's memory, and an import that failed halfway cannot be repeated."""
    if sys.platform != "linux":
        yield
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (hard, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
