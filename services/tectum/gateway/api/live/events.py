"""What a session tells its client. Their fields are described in inference.proto."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Literal

from tectum.gateway.api.timeouts import WriteDeadline
from tectum.gateway.generation.usage import Usage
from tectum.protocol.sampling import Finish, Token
from tectum.runtime.errors import RequestError


@dataclass(frozen=True)
class Started:
    session_id: str
    window_frames: int
    min_change: float
    idle_seconds: float


@dataclass(frozen=True)
class FrameReport:
    index: int
    kept: bool
    reason: Literal["still", "overtaken"] | None = None
    time: float | None = None
    change: float | None = None
    window_start: int | None = None


@dataclass(frozen=True)
class WaitReport:
    id: str
    reason: str
    detail: str


@dataclass(frozen=True)
class AnswerDelta:
    id: str
    text: str
    reasoning: str | None


@dataclass(frozen=True)
class Answer:
    id: str
    text: str
    reasoning: str | None
    frames: Sequence[int]
    times: Sequence[float]
    time_to_first_token: float
    finish: Finish
    usage: Usage
    tokens: Sequence[Token]
    with_logprobs: bool


@dataclass(frozen=True)
class Failure:
    error: RequestError
    id: str | None = None
    index: int | None = None
    will_retry: bool = False


Event = Started | FrameReport | WaitReport | AnswerDelta | Answer | Failure
# The events whose fields are sent as they are, by the names that both transports give them.
PLAIN_EVENT_NAMES = {
    Started: "started",
    FrameReport: "frame",
    WaitReport: "waiting",
    AnswerDelta: "delta",
}
WriteEvent = Callable[[Event], Awaitable[None]]


class EventSender:
    """Lets a session's tasks share its one stream.

    A task of its own writes, because gRPC ends a call whose write is cancelled, and questions are.
    """

    def __init__(self, write: WriteEvent, max_wait: float) -> None:
        self.num_unwritten = 0
        self._write = write
        self._max_wait = max_wait
        # Each task waits for its own event to be written, which bounds the queue.
        self._queue: asyncio.Queue[tuple[Event, asyncio.Event]] = asyncio.Queue()

    async def send(self, event: Event) -> None:
        written = asyncio.Event()
        self._queue.put_nowait((event, written))
        self.num_unwritten += 1
        try:
            await written.wait()
        finally:
            self.num_unwritten -= 1

    async def run(self) -> None:
        with closing(WriteDeadline(self._max_wait)) as deadline:
            while True:
                event, written = await self._queue.get()
                await deadline.wait_for(self._write(event))
                written.set()
                del event  # The next may be long in coming.
