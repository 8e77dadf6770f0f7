"""A live session for `Client`. A thread reads its events, so that the gateway never waits."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Generic, Self, TypeVar, Unpack

from tectum.client.media import ImageSource
from tectum.client.sampling_params import SamplingParams
from tectum.client.watch_messages import (
    AskOptions,
    FrameEvent,
    StandingOptions,
    WatchAnswer,
    WatchDelta,
    WatchOptions,
    ask_request,
    frame_request,
)
from tectum.client.watch_state import (
    BaseSession,
    ErrorHandler,
    OpenQuestion,
    SessionState,
    timed_out,
)
from tectum.v1 import inference_pb2 as api

if TYPE_CHECKING:
    from grpc import _CallIterator

Item = TypeVar("Item")
OpenCall = Callable[[Iterator[api.WatchRequest]], "_CallIterator[api.WatchResponse]"]


class WatchSession(BaseSession):
    """Safe to share between threads. Entering starts it, and leaving drops what is unanswered.

    `on_error` and the callbacks of futures run in the thread that reads events, and must not wait.
    """

    def __init__(
        self,
        open_call: OpenCall,
        options: WatchOptions,
        timeout: float | None,
        on_error: ErrorHandler | None,
    ) -> None:
        self._open_call = open_call
        self._changed = threading.Condition()
        super().__init__(SessionState(options, timeout, on_error, self._changed.notify_all))

    def __enter__(self) -> Self:
        self._call = self._open_call(iter(self._next_request, None))
        self._reader = threading.Thread(target=self._read, name="tectum-watch", daemon=True)
        self._reader.start()
        try:
            with self._changed:
                self._wait(self._state.has_started_or_is_over, "the session to start")
                self._state.raise_failure()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
        self._reader.join()

    def send(
        self, image: ImageSource, *, time: float | None = None, keep: bool = False
    ) -> Future[FrameEvent]:
        """Waits only while earlier frames are still to be written to the network."""
        request = frame_request(image, time, keep)
        future: Future[FrameEvent] = Future()
        with self._changed:
            self._wait(self._state.may_add_frame, "room for a frame")
            self._state.add_frame(request, future)
        return future

    def ask(
        self, text: str, sampling: SamplingParams | None = None, **options: Unpack[AskOptions]
    ) -> WatchAnswer:
        return self.stream_ask(text, sampling, **options).answer()

    def stream_ask(
        self, text: str, sampling: SamplingParams | None = None, **options: Unpack[AskOptions]
    ) -> "Deltas":
        request = ask_request(text, sampling, **options)
        with self._changed:
            return Deltas(self, self._state.add_question(request, standing=False))

    def keep_asking(
        self, text: str, sampling: SamplingParams | None = None, **options: Unpack[StandingOptions]
    ) -> "Answers":
        """A standing question. It needs `every`, in seconds, or `on_change`."""
        request = ask_request(text, sampling, **options)
        with self._changed:
            return Answers(self, self._state.add_question(request, standing=True))

    def end(self) -> None:
        """Sends nothing more, and waits for the last answers, which can be read afterwards."""
        with self._changed:
            self._state.end_requests()
            self._wait(lambda: self._state.is_over, "the session to end")
            self._state.raise_failure()

    def close(self) -> None:
        with self._changed:
            self._state.close()
            # Under the lock, so that the gateway sees a cancelled call and not a graceful end.
            self._call.cancel()

    def _wait(self, is_ready: Callable[[], bool], awaited: str) -> None:
        if not self._changed.wait_for(is_ready, self._state.timeout):
            raise timed_out(awaited, self._state.timeout)

    def _next_request(self) -> api.WatchRequest | None:
        with self._changed:
            self._changed.wait_for(self._state.has_request_or_is_ending)
            return self._state.take_request()

    def _read(self) -> None:
        failure = None
        try:
            for response in self._call:
                with self._changed:
                    self._state.receive(response)
        except Exception as error:
            failure = error
        with self._changed:
            self._state.call_ended(failure)
            self._call.cancel()


class _Replies(Generic[Item]):
    """Leaving a `for` loop over it cancels the question. After `next`, the question goes on."""

    def __init__(self, session: WatchSession, question: OpenQuestion) -> None:
        self._changed, self._state = session._changed, session._state
        self._question = question

    def __iter__(self) -> Iterator[Item]:
        try:
            yield from iter(self._next, None)
        finally:
            self.cancel()

    def __next__(self) -> Item:
        if (item := self._next()) is None:
            raise StopIteration
        return item

    def cancel(self) -> None:
        with self._changed:
            self._state.cancel(self._question)

    def _next(self) -> Item | None:
        raise NotImplementedError

    def _wait(self, is_ready: Callable[[], bool]) -> None:
        try:
            if not self._changed.wait_for(is_ready, self._question.seconds_left()):
                raise self._question.timed_out()
        except BaseException:
            self.cancel()
            raise


class Deltas(_Replies[WatchDelta]):
    """The pieces of one answer. Those that come while nobody reads are joined."""

    def answer(self) -> WatchAnswer:
        """Waits for the whole answer, whether or not its deltas were read."""
        with self._changed:
            self._wait(self._question.has_answer_or_is_over)
            return self._question.only_answer()

    def _next(self) -> WatchDelta | None:
        with self._changed:
            self._wait(self._question.has_delta_or_is_over)
            return self._question.take_delta()


class Answers(_Replies[WatchAnswer]):
    """The answers to a standing question, until it is cancelled or the session ends."""

    def _next(self) -> WatchAnswer | None:
        with self._changed:
            self._wait(self._question.has_answer_or_is_over)
            return self._question.take_answer()
