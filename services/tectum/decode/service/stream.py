"""One Generate stream: the engine's events out, and the gateway's replies in."""

import asyncio
import math
import time
from collections.abc import AsyncIterator

from tectum.decode.engine.events import Ended, Event, Need, Pooled, PromptLogprobs, Settled, Tokens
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


class GenerateStream:
    def __init__(
        self,
        request_id: int,
        plan: Plan,
        engine_thread: EngineThread,
        fetcher: EmbeddingFetcher,
        *,
        holds_tokens: bool,
    ) -> None:
        # Bounded by the engine, which pauses a request whose tokens go unread, then ends it.
        self.events: asyncio.Queue[Event] = asyncio.Queue()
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

    async def write(self, context: rpc.Context) -> None:
        while True:
            match await self.events.get():
                case Need(_, ticket, key) if ticket not in self._fetches:
                    self._needed[ticket] = self._units[key]
                    await context.write(FromDecode(need=FromDecode.Need(ticket=ticket, key=key)))
                case Settled(_, ticket):
                    self._needed.pop(ticket, None)
                    if fetch := self._fetches.pop(ticket, None):
                        fetch.cancel()
                    await context.write(FromDecode(settled=ticket))
                case PromptLogprobs(_, logprobs):
                    sent = await _to_wire([ChoiceToken(0, token, None) for token in logprobs])
                    await context.write(FromDecode(prompt_scores=sent))
                case Tokens(_, tokens, cached):
                    self._held += tokens
                    is_due = time.monotonic() > self._sent_at + _HOLD_SECONDS
                    if is_due or len(self._held) >= wire.TOKENS_PER_SLICE or not self._holds_tokens:
                        await self._send_tokens(context, cached)
                case Pooled(_, vector, cached):
                    values = wire.vector_to_wire(vector)
                    pooled = FromDecode.Pooled(values=values, cached_tokens=cached)
                    await context.write(FromDecode(pooled=pooled))
                case Ended(_, error):
                    if error:
                        raise error
                    if self._held:
                        await self._send_tokens(context)
                    return

    async def _send_tokens(self, context: rpc.Context, cached_tokens: int = 0) -> None:
        tokens, self._held = self._held, []
        self._sent_at = time.monotonic()
        phases = self.timeline.note_tokens()
        sent = await _to_wire(tokens)
        sent.MergeFrom(FromDecode.Tokens(cached_tokens=cached_tokens, phases=phases))
        await context.write(FromDecode(tokens=sent))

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
