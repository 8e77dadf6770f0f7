"""The two ways in which a request reaches a decode pod.

All requests to a pod share one Multiplex stream, so that a step's tokens come in one message. A pod
of an older release has no such stream, and gets a Generate stream for each request.
"""

import asyncio
import contextvars
import itertools
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Protocol

import grpc

from tectum.protocol import wire
from tectum.runtime import rpc, tracing
from tectum.runtime.errors import PodLost, error_for_code
from tectum.v1.decode_pb2 import DecodeServiceGenerateRequest as ToDecode
from tectum.v1.decode_pb2 import DecodeServiceGenerateResponse as FromDecode
from tectum.v1.decode_pb2 import MultiplexRequest, MultiplexResponse

if TYPE_CHECKING:
    from tectum.v1.decode_pb2_grpc import DecodeServiceAsyncStub

TokenReceiver = Callable[[wire.TokenColumns], None]


class Declined(PodLost):
    """The pod says that it cannot serve the call, so the gateway's view of it is out of date."""


class DecodeCall(Protocol):
    """A failed connection raises gRPC's error, and a cancelled call raises CancelledError."""

    was_accepted: bool  # The pod has received the request, or has died while it may have had it.

    def send(self, message: ToDecode) -> None: ...

    async def open(self) -> None:
        """Returns when the pod has accepted the call, or the call has ended."""

    def responses(self) -> AsyncIterator[FromDecode]: ...

    def cancel(self) -> None: ...


class OwnStreamCall:
    def __init__(self, stub: "DecodeServiceAsyncStub") -> None:
        self.was_accepted = False
        self._stub = stub
        self._send_queue: rpc.SendQueue[ToDecode] = rpc.SendQueue()
        self._call: grpc.aio.StreamStreamCall[ToDecode, FromDecode] | None = None

    def send(self, message: ToDecode) -> None:
        self._send_queue.send(message)

    async def open(self) -> None:
        self._call = self._stub.Generate(self._send_queue.messages(), metadata=tracing.metadata())
        self.was_accepted = rpc.ACCEPTED in (await self._call.initial_metadata() or ())

    def responses(self) -> AsyncIterator[FromDecode]:
        assert self._call is not None
        return aiter(self._call)

    def cancel(self) -> None:
        if self._call is not None:
            self._call.cancel()
        self._send_queue.close()


class MultiplexedCall:
    def __init__(self, multiplexer: "Multiplexer", id: int, receive_tokens: TokenReceiver) -> None:
        """`receive_tokens` is called with the plain tokens, in their place among the responses."""
        self.id = id
        self.was_accepted = False
        self.was_sent = False
        self.unsent: list[ToDecode] = []
        self.metadata = tracing.metadata()
        self._multiplexer = multiplexer
        self._receive_tokens = receive_tokens
        # Bounded by decode, which pauses a request whose tokens are not acknowledged.
        self._inbox: deque[FromDecode | wire.TokenColumns] = deque()
        self._is_reading = False  # A response has been taken, and is still being handled.
        self._has_news = asyncio.Event()
        self._has_ended = False
        self._error: BaseException | None = None

    def send(self, message: ToDecode) -> None:
        if not self._has_ended:
            self.unsent.append(message)
            self._multiplexer.note_unsent(self)

    async def open(self) -> None:
        self._multiplexer.add(self)
        await self._has_news.wait()

    async def responses(self) -> AsyncIterator[FromDecode]:
        while self._inbox or not self._has_ended:
            if not self._inbox:
                self._has_news.clear()
                await self._has_news.wait()
            elif isinstance(item := self._inbox.popleft(), wire.TokenColumns):
                self._receive_tokens(item)
            else:
                self._is_reading = True
                yield item
                self._is_reading = False
        if self._error:
            raise self._error

    def cancel(self) -> None:
        self._abandon(asyncio.CancelledError())

    def on_accepted(self) -> None:
        self.was_accepted = True
        self._has_news.set()

    def on_response(self, response: FromDecode) -> None:
        self._inbox.append(response)
        self._has_news.set()

    def on_plain_tokens(self, tokens: wire.TokenColumns) -> None:
        """They skip the inbox, and the waking of a task, unless they would overtake something."""
        if self._inbox or self._is_reading:
            self._inbox.append(tokens)
            return
        try:
            self._receive_tokens(tokens)
        except Exception as error:
            self._abandon(error)

    def on_end(self, error: BaseException | None) -> None:
        self._has_ended, self._error = True, error
        self._has_news.set()

    def _abandon(self, error: BaseException) -> None:
        if not self._has_ended:
            self._multiplexer.cancel(self)
            self._inbox.clear()
            self.on_end(error)


class Multiplexer:
    """The calls to one pod. The first opens the stream, and the first after a failure a new one."""

    def __init__(self, stub: "DecodeServiceAsyncStub") -> None:
        self._stub = stub
        self._ids = itertools.count()
        self._calls: dict[int, MultiplexedCall] = {}
        self._with_unsent: dict[int, MultiplexedCall] = {}  # Oldest first.
        self._cancelled: list[int] = []
        self._has_unsent = asyncio.Event()
        self._reader: asyncio.Task[None] | None = None

    def new_call(self, receive_tokens: TokenReceiver) -> MultiplexedCall:
        return MultiplexedCall(self, next(self._ids), receive_tokens)

    def add(self, call: MultiplexedCall) -> None:
        self._calls[call.id] = call
        self.note_unsent(call)
        if self._reader is None:
            # The stream outlives this request, so it must not inherit its trace and its id.
            self._reader = asyncio.create_task(self._read(), context=contextvars.Context())

    def note_unsent(self, call: MultiplexedCall) -> None:
        if call.id in self._calls:
            self._with_unsent[call.id] = call
            self._has_unsent.set()

    def cancel(self, call: MultiplexedCall) -> None:
        if self._remove(call.id) and call.was_sent:
            self._cancelled.append(call.id)
            self._has_unsent.set()

    def _remove(self, id: int) -> MultiplexedCall | None:
        self._with_unsent.pop(id, None)
        return self._calls.pop(id, None)

    async def _read(self) -> None:
        stream = None
        has_opened = may_have_killed_it = False
        error: BaseException = Declined("the decode pod is shutting down")
        try:
            stream = self._stub.Multiplex(self._requests(self._has_unsent))
            has_opened = rpc.ACCEPTED in (await stream.initial_metadata() or ())
            async for response in stream:
                self._dispatch(response)
        except grpc.aio.AioRpcError as status:
            # gRPC drops the unread messages of a peer that has died, and one may have accepted.
            error, may_have_killed_it = status, has_opened
        except Exception as cause:
            error = cause
        finally:
            if stream is not None:
                stream.cancel()
            for call in self._calls.values():
                call.was_accepted |= may_have_killed_it and call.was_sent
                call.on_end(error)
            self._calls, self._with_unsent, self._cancelled = {}, {}, []
            self._has_unsent.set()
            self._has_unsent, self._reader = asyncio.Event(), None

    def _dispatch(self, message: MultiplexResponse) -> None:
        calls = self._calls  # One that is missing here was cancelled while this was on its way.
        for id in message.accepted:
            if call := calls.get(id):
                call.on_accepted()
        for id, tokens in wire.read_plain_tokens(message.plain_tokens):
            if call := calls.get(id):
                call.on_plain_tokens(tokens)
        for entry in message.responses:
            if call := calls.get(entry.call):
                call.on_response(entry.response)
        for ending in message.endings:
            if call := self._remove(ending.call):
                call.on_end(_error_of(ending))

    async def _requests(self, has_unsent: asyncio.Event) -> AsyncIterator[MultiplexRequest]:
        """Each stream has its own event, so one that has failed takes nothing from the next."""
        while True:
            await has_unsent.wait()
            if has_unsent is not self._has_unsent:
                return
            request = self._take_unsent()
            if not self._with_unsent:
                has_unsent.clear()
            if request.entries:
                yield request

    def _take_unsent(self) -> MultiplexRequest:
        """Long prompts go one to a message, so that together they cannot pass gRPC's limit."""
        request = MultiplexRequest()
        for id in self._cancelled:
            request.entries.add(call=id, cancel=True)
        self._cancelled.clear()
        nbytes = 0
        while self._with_unsent and nbytes < wire.CHUNK_BYTES:
            call = self._with_unsent.pop(next(iter(self._with_unsent)))
            for message in call.unsent:
                entry = request.entries.add(call=call.id, request=message)
                nbytes += message.ByteSize()
                if not call.was_sent:
                    call.was_sent = True
                    entry.metadata.update(call.metadata)
            call.unsent.clear()
        return request


def _error_of(ending: MultiplexResponse.Ending) -> Exception | None:
    if ending.try_another_pod:
        return Declined(ending.details)
    return error_for_code(ending.code, ending.details) if ending.code else None
