"""What a client knows of its live session: what is unsent, and who waits for which event.

It neither waits nor locks. `watch` drives it from threads, and `async_watch` from an event loop.
"""

import asyncio
import concurrent.futures
import contextlib
import itertools
import logging
from collections import deque
from collections.abc import Callable
from time import monotonic

import grpc

from tectum.client.watch_messages import (
    FrameEvent,
    WatchAnswer,
    WatchDelta,
    WatchOptions,
    is_standing,
    start_request,
)
from tectum.runtime.errors import (
    InvalidRequest,
    NotFound,
    Overloaded,
    RequestError,
    Unavailable,
    error_for_code,
)
from tectum.v1 import inference_pb2 as api

logger = logging.getLogger(__name__)

MAX_UNSENT_FRAMES = 2
MAX_FRAMES_WITHOUT_EVENT = 1024
MAX_OPEN_QUESTIONS = 256
MAX_UNREAD_ANSWERS = 256
# If a call ends during a write, grpc.aio may replace its status with the write's own failure.
_WRITE_FAILURES = ("execute_batch", "Internal error from Core")

ErrorHandler = Callable[[RequestError], None]
FrameFuture = concurrent.futures.Future[FrameEvent] | asyncio.Future[FrameEvent]


class OpenQuestion:
    """What has come for one question, and has not been read."""

    def __init__(self, request: api.WatchRequest, timeout: float | None) -> None:
        self.request = request
        self._timeout = timeout
        self._asked_at = monotonic()
        self.delta: WatchDelta | None = None  # Unread deltas are joined, so one answer bounds them.
        self.answers: deque[WatchAnswer] = deque(maxlen=MAX_UNREAD_ANSWERS)
        self.answers_dropped = 0
        self.waiting_for = ""
        self.is_over = False
        self.error: Exception | None = None

    def has_delta_or_is_over(self) -> bool:
        return self.delta is not None or self.is_over

    def has_answer_or_is_over(self) -> bool:
        return bool(self.answers) or self.is_over

    def take_delta(self) -> WatchDelta | None:
        delta, self.delta = self.delta, None
        if delta is None and self.error:
            raise self.error
        return delta

    def take_answer(self) -> WatchAnswer | None:
        if not self.answers and self.error:
            raise self.error
        return self.answers.popleft() if self.answers else None

    def only_answer(self) -> WatchAnswer:
        if not self.answers:
            raise self.error or RequestError("the question was cancelled")
        return self.answers[0]

    def seconds_left(self) -> float | None:
        return None if self._timeout is None else self._asked_at + self._timeout - monotonic()

    def timed_out(self) -> TimeoutError:
        cause = f" (held up by {self.waiting_for})" if self.waiting_for else ""
        return timed_out(f"the answer{cause}", self._timeout)


class SessionState:
    """`notify` wakes all who wait for a change. `on_error` gets the errors that end nothing."""

    def __init__(
        self,
        options: WatchOptions,
        timeout: float | None,
        on_error: ErrorHandler | None,
        notify: Callable[[], None],
    ) -> None:
        self.timeout = timeout
        self.started: api.WatchResponse.Started | None = None
        self.is_over = False
        self.failure: Exception | None = None  # Why the call ended, unless the client ended it.
        self._notify = notify
        self._on_error = on_error or _log
        self._is_ending = False
        self._unsent = deque([start_request(options)])
        self._frames: dict[int, FrameFuture] = {}
        self._frame_indexes = itertools.count()
        self._questions: dict[str, OpenQuestion] = {}
        self._question_ids = map(str, itertools.count())

    def has_started_or_is_over(self) -> bool:
        return self.started is not None or self.is_over

    def may_add_frame(self) -> bool:
        """Also true once no frame will be taken any more, so that `add_frame` says why."""
        unsent = sum(request.HasField("frame") for request in list(self._unsent))
        has_room = unsent < MAX_UNSENT_FRAMES and len(self._frames) < MAX_FRAMES_WITHOUT_EVENT
        return has_room or self._is_ending

    def add_frame(self, request: api.WatchRequest, future: FrameFuture) -> None:
        self._require_open()
        self._frames[next(self._frame_indexes)] = future
        self._queue(request)

    def add_question(self, request: api.WatchRequest, *, standing: bool) -> OpenQuestion:
        self._require_open()
        if standing != is_standing(request):
            raise InvalidRequest("keep_asking needs every or on_change, and ask takes neither")
        if len(self._questions) >= MAX_OPEN_QUESTIONS:
            raise Overloaded(f"{MAX_OPEN_QUESTIONS} questions are open, the most for one session")
        request.ask.id = next(self._question_ids)
        question = OpenQuestion(request, None if standing else self.timeout)
        self._questions[request.ask.id] = question
        self._queue(request)
        return question

    def cancel(self, question: OpenQuestion) -> None:
        if question.is_over:
            return
        self._close(question, None)
        if question.request in self._unsent:
            self._unsent.remove(question.request)
        elif not self._is_ending:
            cancel = api.WatchRequest.Cancel(id=question.request.ask.id)
            self._unsent.append(api.WatchRequest(cancel=cancel))
        self._notify()

    def end_requests(self) -> None:
        self._is_ending = True
        self._notify()

    def has_request_or_is_ending(self) -> bool:
        return bool(self._unsent) or self._is_ending

    def take_request(self) -> api.WatchRequest | None:
        """None ends the client's half of the call."""
        self._notify()
        return self._unsent.popleft() if self._unsent else None

    def receive(self, response: api.WatchResponse) -> None:
        """Events that a later release adds, and those of cancelled questions, are passed over."""
        match response.WhichOneof("event"):
            case "started":
                self.started = response.started
            case "frame":
                self._settle_frame(response.frame.index, FrameEvent.of(response.frame))
            case "waiting" if question := self._questions.get(response.waiting.id):
                question.waiting_for = f"{response.waiting.reason}: {response.waiting.detail}"
            case "delta" if question := self._questions.get(response.delta.id):
                self._receive_delta(question, response.delta)
            case "answer" if question := self._questions.get(response.answer.id):
                self._receive_answer(question, response.answer)
            case "error":
                self._receive_error(response.error)
        self._notify()

    def call_ended(self, error: Exception | None) -> None:
        if self.is_over:
            return
        if isinstance(error, grpc.RpcError):
            self.failure = _error_of_status(error)
        elif error is None and not self._is_ending:
            self.failure = Unavailable("the gateway ended the session")
        else:
            self.failure = error
        self._release(self.failure or Unavailable("the session ended before the gateway replied"))

    def close(self) -> None:
        if not self.is_over:
            self._release(RequestError("the session was closed"))

    def raise_failure(self) -> None:
        if self.failure:
            raise self.failure

    def _require_open(self) -> None:
        self.raise_failure()
        if self._is_ending:
            raise InvalidRequest("the session has ended")
        if self.started is None:
            raise InvalidRequest("the session has not started; use it in a `with` statement")

    def _queue(self, request: api.WatchRequest) -> None:
        self._unsent.append(request)
        self._notify()

    def _receive_delta(self, question: OpenQuestion, delta: api.WatchResponse.Delta) -> None:
        question.waiting_for = ""
        if not is_standing(question.request):
            unread = question.delta or WatchDelta("", "")
            question.delta = WatchDelta(
                unread.text + delta.text, unread.reasoning + delta.reasoning
            )

    def _receive_answer(self, question: OpenQuestion, answer: api.WatchResponse.Answer) -> None:
        if len(question.answers) == MAX_UNREAD_ANSWERS:
            question.answers_dropped += 1
            if question.answers_dropped == 1:
                message = f"{MAX_UNREAD_ANSWERS} answers are unread, so the oldest are dropped"
                self._on_error(Overloaded(message))
        question.answers.append(WatchAnswer.of(answer))
        if not is_standing(question.request):
            self._close(question, None)

    def _receive_error(self, event: api.WatchResponse.Error) -> None:
        error = error_for_code(event.code, event.message)
        if self.started is None:  # The gateway would wait for a better start, but none will come.
            self.call_ended(error)
        elif event.HasField("index"):
            self._settle_frame(event.index, error)
        elif event.will_retry or not event.HasField("id"):
            self._on_error(error)
        elif question := self._questions.get(event.id):
            self._close(question, error)

    def _settle_frame(self, index: int, outcome: FrameEvent | Exception) -> None:
        future = self._frames.pop(index, None)
        if future is None:
            return
        # The caller may have cancelled the future.
        with contextlib.suppress(concurrent.futures.InvalidStateError, asyncio.InvalidStateError):
            if isinstance(outcome, FrameEvent):
                future.set_result(outcome)
                return
            future.set_exception(outcome)
            if self.is_over:
                future.exception()  # Otherwise asyncio logs the session's end for each frame.

    def _close(self, question: OpenQuestion, error: Exception | None) -> None:
        self._questions.pop(question.request.ask.id, None)
        question.is_over, question.error = True, error

    def _release(self, error: Exception) -> None:
        """Gives every waiter the error. A standing question just ends, unless the call failed."""
        self.is_over = self._is_ending = True
        self._unsent.clear()
        for question in list(self._questions.values()):
            self._close(question, self.failure if is_standing(question.request) else error)
        for index in list(self._frames):
            self._settle_frame(index, error)
        self._notify()


class BaseSession:
    def __init__(self, state: SessionState) -> None:
        self._state = state

    @property
    def started(self) -> api.WatchResponse.Started | None:
        """The session's id, and the settings that apply to it."""
        return self._state.started

    @property
    def failure(self) -> Exception | None:
        """What ended the whole session, as opposed to one frame or question."""
        return self._state.failure


def timed_out(awaited: str, seconds: float | None) -> TimeoutError:
    return TimeoutError(f"waited for {awaited} for longer than the timeout of {seconds} s")


def _error_of_status(status: grpc.RpcError) -> RequestError:
    if status.code() is grpc.StatusCode.UNIMPLEMENTED:
        return NotFound("this gateway is of an older release, without live sessions; upgrade it")
    details = status.details() or ""
    if status.code() is grpc.StatusCode.INTERNAL and any(w in details for w in _WRITE_FAILURES):
        return Unavailable("the session was cut off while a message was being sent")
    return error_for_code(status.code().name, details)


def _log(error: RequestError) -> None:
    logger.warning("a live session goes on after an error: %s", error)
