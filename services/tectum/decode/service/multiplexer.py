"""One gateway's Multiplex stream, which carries all of its Generate calls.

A gRPC message takes as much of the interpreter, which the engine shares, as some hundred tokens in
it do. So all that the calls have to say after a step leaves in one message.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping

from tectum.protocol import wire
from tectum.protocol.sampling import ChoiceToken
from tectum.runtime import rpc
from tectum.runtime.errors import PodLost
from tectum.runtime.tasks import run_until_first_ends
from tectum.runtime.threads import in_slices
from tectum.v1.decode_pb2 import DecodeServiceGenerateRequest as ToDecode
from tectum.v1.decode_pb2 import DecodeServiceGenerateResponse as FromDecode
from tectum.v1.decode_pb2 import MultiplexRequest, MultiplexResponse

_ENTRIES_PER_SLICE = 32


class _NextMessage:
    """What has gathered since the last one. Each request's unread tokens are bounded, so it is."""

    def __init__(self) -> None:
        self.message = MultiplexResponse()
        self.plain_tokens: list[tuple[int, list[ChoiceToken]]] = []
        self.calls_with_responses: set[int] = set()
        self.has_content = asyncio.Event()
        self.was_sent = asyncio.Event()


class MultiplexServer:
    def __init__(
        self,
        serve: Callable[["MultiplexedCaller", AsyncIterator[ToDecode]], Awaitable[None]],
        closing: asyncio.Event,
    ) -> None:
        """Once `closing` is set, new calls are refused, and the stream ends with the last one."""
        self.next = _NextMessage()
        self._serve = serve
        self._closing = closing
        self._calls: dict[int, tuple[rpc.SendQueue[ToDecode], asyncio.Task[None]]] = {}

    async def run(self, requests: AsyncIterator[MultiplexRequest], context: rpc.Context) -> None:
        try:
            await run_until_first_ends(self._read(requests), self._write(context), self._wake())
        finally:
            for _, task in self._calls.values():
                task.cancel()

    async def _read(self, requests: AsyncIterator[MultiplexRequest]) -> None:
        async for request in requests:
            # One message may start a thousand calls, and tokens must not wait for all.
            async for entries in in_slices(request.entries, _ENTRIES_PER_SLICE):
                for entry in entries:
                    self._handle(entry)

    def _handle(self, entry: MultiplexRequest.Entry) -> None:
        if entry.call not in self._calls and entry.request.HasField("start"):
            self._open(MultiplexedCaller(self, entry.call, dict(entry.metadata)))
        if entry.call not in self._calls:  # It ended while this was on its way.
            return
        inbox, task = self._calls[entry.call]
        if entry.cancel:
            task.cancel()
            del self._calls[entry.call]
            self._wake_if_closing()
        else:
            inbox.send(entry.request)

    def _open(self, call: "MultiplexedCaller") -> None:
        inbox: rpc.SendQueue[ToDecode] = rpc.SendQueue()
        self._calls[call.id] = inbox, asyncio.create_task(self._run_call(call, inbox.messages()))

    async def _run_call(self, call: "MultiplexedCaller", requests: AsyncIterator[ToDecode]) -> None:
        ending = MultiplexResponse.Ending(call=call.id)
        try:
            if self._closing.is_set():
                raise PodLost("the decode pod is shutting down")
            await self._serve(call, requests)
        except Exception as cause:
            error = rpc.report(cause)
            ending.code, ending.details = error.code, rpc.details_of(error)
            ending.try_another_pod = isinstance(error, PodLost)
        self._calls.pop(call.id, None)
        self.next.message.endings.append(ending)
        self.next.has_content.set()

    async def _write(self, context: rpc.Context) -> None:
        while self._calls or self.next.has_content.is_set() or not self._closing.is_set():
            await self.next.has_content.wait()
            await asyncio.sleep(0)  # The calls that the same step woke add what they have.
            taken, self.next = self.next, _NextMessage()
            if taken.plain_tokens:
                wire.write_plain_tokens(taken.plain_tokens, taken.message.plain_tokens)
            await context.write(taken.message)
            taken.was_sent.set()

    async def _wake(self) -> None:
        """An idle stream must notice too that the pod is closing."""
        await self._closing.wait()
        self._wake_if_closing()
        await asyncio.Event().wait()

    def _wake_if_closing(self) -> None:
        if self._closing.is_set():
            self.next.has_content.set()


class MultiplexedCaller:
    """Where one request's answer is written."""

    def __init__(self, multiplexer: MultiplexServer, id: int, headers: Mapping[str, str]) -> None:
        self.id = id
        self.headers = headers
        self._multiplexer = multiplexer

    async def accept(self) -> None:
        """Returns once this has left, so that the gateway knows even if the request hangs us."""
        outgoing = self._multiplexer.next
        outgoing.message.accepted.append(self.id)
        outgoing.has_content.set()
        await outgoing.was_sent.wait()

    async def write(self, response: FromDecode) -> None:
        outgoing = self._multiplexer.next
        outgoing.message.responses.add(call=self.id, response=response)
        outgoing.calls_with_responses.add(self.id)
        outgoing.has_content.set()

    def try_write_plain(self, tokens: list[ChoiceToken]) -> bool:
        """A message's plain tokens are read first, so they must not join an earlier response."""
        outgoing = self._multiplexer.next
        if self.id in outgoing.calls_with_responses:
            return False
        if not outgoing.plain_tokens:
            outgoing.has_content.set()
        outgoing.plain_tokens.append((self.id, tokens))
        return True
