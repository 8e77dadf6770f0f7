"""DecodeService: joins each Generate stream to the engine's thread."""

import asyncio
import itertools
from collections.abc import AsyncIterator

from tectum.decode.events import Ended, Event, Need, PromptScores, Settled, Tokens
from tectum.decode.fetcher import Fetcher
from tectum.decode.grammars import GrammarCompiler
from tectum.decode.loop import EngineLoop
from tectum.models.spec import ModelSpec
from tectum.protocol import wire
from tectum.protocol.plan import Plan, Unit
from tectum.protocol.sampling import ChoiceToken
from tectum.runtime import rpc
from tectum.runtime.errors import InvalidRequest, NotFound, as_request_error, quoted
from tectum.v1 import decode_pb2_grpc
from tectum.v1.decode_pb2 import DecodeServiceDescribeRequest, DecodeServiceDescribeResponse
from tectum.v1.decode_pb2 import DecodeServiceGenerateRequest as Request
from tectum.v1.decode_pb2 import DecodeServiceGenerateResponse as Response


class DecodeServicer(decode_pb2_grpc.DecodeServiceServicer):
    def __init__(
        self,
        loop: EngineLoop,
        spec: ModelSpec,
        description: DecodeServiceDescribeResponse,
        grammars: GrammarCompiler,
    ) -> None:
        self._loop = loop
        self._spec = spec
        self._description = description
        self._grammars = grammars
        self._fetcher = Fetcher()
        self._request_ids = itertools.count()
        self._streams: dict[int, _Stream] = {}

    def dispatch(self, events: list[Event]) -> None:
        for event in events:
            if stream := self._streams.get(event.request_id):
                stream.events.put_nowait(event)

    async def Describe(
        self, request: DecodeServiceDescribeRequest, context: rpc.Context
    ) -> DecodeServiceDescribeResponse:
        return self._description

    async def Generate(  # type: ignore[override]  # It writes to the context rather than yield.
        self, request_iterator: AsyncIterator[Request], context: rpc.Context
    ) -> None:
        async with rpc.errors_as_status(context):
            first = await anext(request_iterator, None)
            if first is None or not first.HasField("start"):
                raise InvalidRequest("the first message must be a Start")
            start = first.start
            plan, sampling = self._read_plan(start), wire.sampling_from_wire(start.sampling)

            request_id = next(self._request_ids)
            stream = self._streams[request_id] = _Stream(
                request_id, plan, self._loop, self._fetcher
            )
            self._loop.post(lambda engine: engine.add(request_id, plan, sampling, start.priority))
            helpers = [asyncio.create_task(stream.read(request_iterator))]
            if sampling.grammar:
                helpers.append(asyncio.create_task(self._compile(request_id, sampling.grammar)))
            try:
                await stream.write(context)
            finally:
                for helper in helpers:
                    helper.cancel()
                stream.cancel_fetches()
                del self._streams[request_id]
                self._loop.post(lambda engine: engine.abort(request_id))

    async def _compile(self, request_id: int, grammar: str) -> None:
        try:
            guide = await self._grammars.compile(grammar)
        except Exception as cause:
            error = as_request_error(cause, "compiling the grammar")
            self._loop.post(lambda engine: engine.abort(request_id, error))
        else:
            self._loop.post(lambda engine: engine.set_guide(request_id, guide))

    def _read_plan(self, start: Request.Start) -> Plan:
        decoder = self._spec.decoder
        row_bytes = self._spec.embedding_row_bytes(self._description.model.dtype)
        plan = wire.plan_from_wire(
            start.plan, decoder.input_vocab_size, decoder.position_axes, row_bytes
        )
        if plan.spans if decoder.cross_layers else plan.cross_spans:
            raise InvalidRequest("this model does not read units in the way that the plan asks")
        if plan.adapter and plan.adapter not in self._description.adapters:
            raise NotFound(f"the adapter {quoted(plan.adapter)} is not loaded (--lora-modules)")
        return plan


class _Stream:
    def __init__(self, request_id: int, plan: Plan, loop: EngineLoop, fetcher: Fetcher) -> None:
        # Bounded by the engine, which pauses a request whose tokens go unread, then ends it.
        self.events: asyncio.Queue[Event] = asyncio.Queue()
        self._request_id = request_id
        self._loop = loop
        self._fetcher = fetcher
        self._units = {unit.key: unit for unit in plan.units}
        self._needed: dict[int, Unit] = {}
        self._fetches: dict[int, asyncio.Task[None]] = {}

    async def write(self, context: rpc.Context) -> None:
        while True:
            match await self.events.get():
                case Need(_, ticket, key) if ticket not in self._fetches:
                    self._needed[ticket] = self._units[key]
                    await context.write(Response(need=Response.Need(ticket=ticket, key=key)))
                case Settled(_, ticket):
                    self._needed.pop(ticket, None)
                    if fetch := self._fetches.pop(ticket, None):
                        fetch.cancel()
                    await context.write(Response(settled=ticket))
                case PromptScores(_, scores):
                    scored = (wire.token_to_wire(ChoiceToken(0, token, None)) for token in scores)
                    await context.write(Response(prompt_scores=Response.Tokens(tokens=scored)))
                case Tokens(_, tokens, cached):
                    sent = Response.Tokens(
                        tokens=map(wire.token_to_wire, tokens), cached_tokens=cached
                    )
                    await context.write(Response(tokens=sent))
                case Ended(_, error):
                    if error:
                        raise error
                    return

    async def read(self, requests: AsyncIterator[Request]) -> None:
        async for request in requests:
            self._handle(request)

    def _handle(self, request: Request) -> None:
        request_id = self._request_id
        match request.WhichOneof("step"):
            case "ready":
                ticket = request.ready.ticket
                if ticket in self._needed and ticket not in self._fetches:
                    fetch = self._fetch(request.ready, self._needed[ticket])
                    self._fetches[ticket] = asyncio.create_task(fetch)
            case "stop_choice":
                self._loop.post(lambda engine: engine.stop_choice(request_id, request.stop_choice))
            case "tokens_read":
                self._loop.post(lambda engine: engine.mark_read(request_id, request.tokens_read))

    async def _fetch(self, ready: Request.Ready, unit: Unit) -> None:
        embedding = await self._fetcher.fetch(ready.encoder_address, unit, ready.lease)
        if embedding is None:
            del self._fetches[ready.ticket]
        else:
            self._loop.post(lambda engine: engine.deliver(ready.ticket, embedding))

    def cancel_fetches(self) -> None:
        for fetch in self._fetches.values():
            fetch.cancel()
