"""One Generate call: the engine's events out, and the gateway's replies in."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Mapping
from typing import Protocol

from tectum.decode.engine.events import (
    Ended,
    Event,
    Need,
    Pooled,
    PromptLogprobs,
    Settled,
    Tokens,
    Waits,
)
from tectum.decode.service.embedding_fetcher import EmbeddingFetcher
from tectum.decode.service.engine_thread import EngineThread
from tectum.decode.service.timeline import Timeline
from tectum.protocol import wire
from tectum.protocol.plan import Plan, Unit
from tectum.protocol.sampling import ChoiceToken
from tectum.runtime import rpc
from tectum.runtime.threads import in_slices
from tectum.v1.decode_pb2 import DecodeServiceGenerateRequest as ToDecode
from tectum.v1.decode_pb2 import DecodeServiceGenerateResponse as FromDecode

# A message costs both services more than a token does. So where no client reads them as they come,
# tokens are held back, though not for so long that a failover would have much to do again.
_HOLD_SECONDS = 1.0


class Caller(Protocol):
    """The gateway's end of a call."""

    headers: Mapping[str, str]

    async def accept(self) -> None: ...

    async def write(self, response: FromDecode) -> None: ...

    def try_write_plain(self, tokens: list[ChoiceToken]) -> bool:
        """Send tokens that have no logprobs the cheap way, if that can be done now."""


class OwnStreamCaller:
    """A call from a gateway of an older release, which opens a gRPC stream for each."""

    def __init__(self, context: rpc.Context) -> None:
        self.headers: Mapping[str, str] = rpc.headers(context)
        self._context = context

    async def accept(self) -> None:
        await self._context.send_initial_metadata(((rpc.ACCEPTED, "1"),))

    async def write(self, response: FromDecode) -> None:
        await self._context.write(response)

    def try_write_plain(self, tokens: list[ChoiceToken]) -> bool:
        return False


class GenerateStream:
    def __init__(
        self,
        request_id: int,
        plan: Plan,
        engine_thread: EngineThread,
        fetcher: EmbeddingFetcher,
        call: Caller,
        *,
        has_logprobs: bool,
        holds_tokens: bool,
    ) -> None:
        # Bounded by the engine, which pauses a request whose tokens go unread, then ends it.
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        # True after the first tokens, while `write` has nothing that later ones could overtake.
        self._may_skip_queue = False
        self._has_logprobs = has_logprobs
        self._call = call
        self.timeline = Timeline()
        self._request_id = request_id
        self._engine_thread = engine_thread
        self._fetcher = fetcher
        self._holds_tokens = holds_tokens
        self._held: list[ChoiceToken] = []
        self._sent_at = -math.inf
        self._units = {unit.key: unit for unit in plan.units}
        self._needed: dict[int, Unit] = {}
        self._fetches: dict[int, asyncio.Task[None]] = {}

    def put(self, event: Event) -> None:
        """Most events are a few plain tokens, which are sent from here, with no task woken."""
        if self._may_skip_queue and isinstance(event, Tokens):
            send = self._hold_or_try_write if self._holds_tokens else self._call.try_write_plain
            if send(event.tokens):
                return
        if isinstance(event, Waits):  # It skips the queue, since `write` may be stuck.
            self.timeline.change(event.reason, event.since)
        else:
            self._may_skip_queue = False
            self._events.put_nowait(event)

    async def write(self) -> None:
        call = self._call
        while True:
            if self._sent_at > -math.inf and not self._has_logprobs:
                self._may_skip_queue = self._events.empty()
            match await self._events.get():
                case Need(_, ticket, key) if ticket not in self._fetches:
                    self._needed[ticket] = self._units[key]
                    await call.write(FromDecode(need=FromDecode.Need(ticket=ticket, key=key)))
                case Settled(_, ticket):
                    self._needed.pop(ticket, None)
                    if fetch := self._fetches.pop(ticket, None):
                        fetch.cancel()
                    await call.write(FromDecode(settled=ticket))
                case PromptLogprobs(_, logprobs):
                    sent = await _to_wire([ChoiceToken(0, token, None) for token in logprobs])
                    await call.write(FromDecode(prompt_scores=sent))
                case Tokens(_, tokens, cached):
                    should_hold = self._should_hold(tokens)
                    self._held += tokens
                    if not should_hold:
                        await self._send_tokens(cached)
                case Pooled(_, vector, cached):
                    values = wire.vector_to_wire(vector)
                    pooled = FromDecode.Pooled(values=values, cached_tokens=cached)
                    await call.write(FromDecode(pooled=pooled))
                case Ended(_, error):
                    if error:
                        raise error
                    if self._held:
                        await self._send_tokens()
                    return

    def _should_hold(self, new_tokens: list[ChoiceToken]) -> bool:
        return (
            self._holds_tokens
            and len(self._held) + len(new_tokens) < wire.TOKENS_PER_SLICE
            and time.monotonic() <= self._sent_at + _HOLD_SECONDS
        )

    def _hold_or_try_write(self, tokens: list[ChoiceToken]) -> bool:
        if self._should_hold(tokens):
            self._held += tokens
        elif self._call.try_write_plain(self._held + tokens):
            self._held, self._sent_at = [], time.monotonic()
        else:
            return False
        return True

    async def _send_tokens(self, cached_tokens: int = 0) -> None:
        tokens, self._held = self._held, []
        self._sent_at = time.monotonic()
        phases = self.timeline.note_tokens()
        sent = await _to_wire(tokens)
        sent.MergeFrom(FromDecode.Tokens(cached_tokens=cached_tokens, phases=phases))
        await self._call.write(FromDecode(tokens=sent))

    async def read(self, requests: AsyncIterator[ToDecode]) -> None:
        async for request in requests:
            self._handle(request)

    def _handle(self, request: ToDecode) -> None:
        request_id = self._request_id
        match request.WhichOneof("step"):
            case "ready":
                ticket = request.ready.ticket
                if ticket in self._needed and ticket not in self._fetches:
                    fetch = self._fetch(request.ready, self._needed[ticket])
                    self._fetches[ticket] = asyncio.create_task(fetch)
            case "queued" if request.queued in self._needed:
                self._engine_thread.post(lambda engine: engine.mark_queued(request_id))
            case "stop_choice":
                self._engine_thread.post(
                    lambda engine: engine.stop_choice(request_id, request.stop_choice)
                )
            case "tokens_read":
                self._engine_thread.post(
                    lambda engine: engine.mark_read(request_id, request.tokens_read)
                )

    async def _fetch(self, ready: ToDecode.Ready, unit: Unit) -> None:
        with self.timeline.fetching():
            embedding = await self._fetcher.fetch(ready.encoder_address, unit, ready.lease)
        if embedding is None:
            del self._fetches[ready.ticket]  # The engine's next Need for it then gets through.
        else:
            self._engine_thread.post(lambda engine: engine.deliver(ready.ticket, embedding))

    def close(self) -> None:
        self.timeline.close()
        for fetch in self._fetches.values():
            fetch.cancel()


async def _to_wire(tokens: list[ChoiceToken]) -> FromDecode.Tokens:
    """A beam search ends with all of its tokens at once, which can be a great many."""
    message = FromDecode.Tokens()
    async for some in in_slices(tokens, wire.TOKENS_PER_SLICE):
        message.tokens.extend(map(wire.token_to_wire, some))
    return message
