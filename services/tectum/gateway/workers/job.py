"""A piece of work for a worker process."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from tectum.runtime.errors import RequestError

R = TypeVar("R")

MAX_KEPT_BYTES = 80 * 2**20  # By one idle worker. A photo of 12 megapixels decodes to 47 MiB.


class NeedsMemory(MemoryError):
    """A job has found that its reservation is too small. It is run again with this many bytes."""

    def __init__(self, nbytes: int) -> None:
        super().__init__(nbytes)
        self.nbytes = nbytes


@dataclass(frozen=True)
class CpuLimit:
    seconds: float
    flag: str


class Link(Protocol):
    """A running job's way to the gateway."""

    @property
    def preloaded(self) -> Any:
        """What the worker's zygote has loaded for all jobs."""

    def ask(self, message: Any) -> Any:
        """Send a message to the job's `answer`, and wait for the result."""

    def require_memory(self, nbytes: int) -> None:
        """Call it once a file's header has told what decoding will take. See `NeedsMemory`."""

    def limit_time_between_messages(self, limit: CpuLimit) -> None:
        """From now on, the job is refused if it computes for this long without a message."""


@dataclass(frozen=True)
class Job(Generic[R]):
    """A job may be stopped at any point and run again, so it must have no lasting effect."""

    doing: str  # For errors: "decoding it".
    function: Callable[[Link], R]  # It is pickled, and so is its result.
    input_bytes: int
    memory: int = 0  # A first estimate of what it takes.
    most_memory: int | None = None  # By default, all that the pool has.
    # Runs in the gateway, on a thread.
    answer: Callable[[Any], Any] = lambda _: None
    # Asked just before the job starts, since another may have had the same result meanwhile.
    cached: Callable[[], R | None] = lambda: None
    cpu_limit: CpuLimit | None = None
    # For so long afterwards, its worker may keep the decoded image's memory for another such job.
    keep_seconds: float = 0


@dataclass(frozen=True)
class MemoryLimit:
    """The first of the two messages that start a job."""

    nbytes: int
    can_grow: bool
    keep_seconds: float = 0


@dataclass(frozen=True)
class Question:
    message: Any


@dataclass(frozen=True)
class Outcome:
    """A worker's last message about a job."""

    result: Any = None
    error: RequestError | MemoryError | None = None
    traceback: str = ""
