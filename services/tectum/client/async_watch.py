"""A live session for `AsyncClient`. A task reads its events, so that the gateway never waits."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Generic, Self, TypeVar, Unpack

import grpc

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
from tectum.runtime.errors import RequestError
from tectum.runtime.tasks import Signal
from tectum.v1 import inference_pb2 as api

Item = TypeVar("Item")
OpenCall = Callable[
    [AsyncIterator[api.WatchRequest]],
    "grpc.aio.StreamStreamCall[api.WatchRequest, api.WatchResponse]",
]


class AsyncWatchSession(BaseSession):
    """`WatchSession` for asyncio. Cancelling a task that waits for a question cancels that."""

    def __init__(
        self,
        open_call: OpenCall,
        options: WatchOptions,
        timeout: float | None,
        on_error: ErrorHandler | None,
    ) -> None:
        self._open_call = open_call
        self._changed = Signal()
        super().__init__(SessionState(options, timeout, on_error, self._changed.notify))

    async def __aenter__(self) -> Self:
        self._call = self._open_call(self._requests())
        self._reader = asyncio.create_task(self._read())
        try:
            await self._wait(self._state.has_started_or_is_over, "the session to start")
            self._state.raise_failure()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def send(
        self, image: ImageSource, *, time: float | None = None, keep: bool = False
    ) -> asyncio.Future[FrameEvent]:
        """Awaiting this queues the frame. Awaiting its result gives the frame's event."""
        request = await asyncio.to_thread(frame_request, image, time, keep)
        await self._wait(self._state.may_add_frame, "room for a frame")
        future: asyncio.Future[FrameEvent] = asyncio.Future()
        self._state.add_frame(request, future)
        return future

    async def ask(
        self, text: str, sampling: SamplingParams | None = None, **options: Unpack[AskOptions]
    ) -> WatchAnswer:
        return await self.stream_ask(text, sampling, **options).answer()

    def stream_ask(
        self, text: str, sampling: SamplingParams | None = None, **options: Unpack[AskOptions]
    ) -> "AsyncDeltas":
        question = self._state.add_question(ask_request(text, sampling, **options), standing=False)
        return AsyncDeltas(self, question)

    def keep_asking(
        self, text: str, sampling: SamplingParams | None = None, **options: Unpack[StandingOptions]
    ) -> "AsyncAnswers":
        question = self._state.add_question(ask_request(text, sampling, **options), standing=True)
        return AsyncAnswers(self, question)

    async def end(self) -> None:
        self._state.end_requests()
        await self._wait(lambda: self._state.is_over, "the session to end")
        self._state.raise_failure()

    async def close(self) -> None:
        self._state.close()
        self._call.cancel()
        await asyncio.wait([self._reader])

    async def _wait(self, is_ready: Callable[[], bool], awaited: str) -> None:
        if not await self._wait_for(is_ready, self._state.timeout):
            raise timed_out(awaited, self._state.timeout)

    async def _wait_for(self, is_ready: Callable[[], bool], seconds: float | None) -> bool:
        try:
            async with asyncio.timeout(seconds):
                await self._changed.until(is_ready)
        except TimeoutError:
            return False
        return True

    async def _requests(self) -> AsyncIterator[api.WatchRequest]:
        while await self._wait_for(self._state.has_request_or_is_ending, None):
            if (request := self._state.take_request()) is None:
                return
            yield request

    async def _read(self) -> None:
        # gRPC raises CancelledError in the reader of a call whose channel is closed.
        failure: Exception | None = RequestError("the session's client was closed")
        try:
            async for response in self._call:
                self._state.receive(response)
            failure = None
        except Exception as error:
            failure = error
        finally:
            self._state.call_ended(failure)
            self._call.cancel()


class _AsyncReplies(Generic[Item]):
    """Leaving an `async for` loop over it cancels the question. After `anext`, that goes on."""

    def __init__(self, session: AsyncWatchSession, question: OpenQuestion) -> None:
        self._session = session
        self._question = question

    async def __aiter__(self) -> AsyncIterator[Item]:
        try:
            while (item := await self._next()) is not None:
                yield item
        finally:
            self.cancel()

    async def __anext__(self) -> Item:
        if (item := await self._next()) is None:
            raise StopAsyncIteration
        return item

    def cancel(self) -> None:
        self._session._state.cancel(self._question)

    async def _next(self) -> Item | None:
        raise NotImplementedError

    async def _wait(self, is_ready: Callable[[], bool]) -> None:
        try:
            if not await self._session._wait_for(is_ready, self._question.seconds_left()):
                raise self._question.timed_out()
        except BaseException:
            self.cancel()
            raise


class AsyncDeltas(_AsyncReplies[WatchDelta]):
    async def answer(self) -> WatchAnswer:
        await self._wait(self._question.has_answer_or_is_over)
        return self._question.only_answer()

    async def _next(self) -> WatchDelta | None:
        await self._wait(self._question.has_delta_or_is_over)
        return self._question.take_delta()


class AsyncAnswers(_AsyncReplies[WatchAnswer]):
    async def _next(self) -> WatchAnswer | None:
        await self._wait(self._question.has_answer_or_is_over)
        return self._question.take_answer()
