"""One request's stream with a decode pod: tokens in, text out, and Needs answered on the side."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Self

import grpc

from tectum.gateway.choices import ChoiceReader, Delta
from tectum.gateway.fleet import DecodePod, EncoderPod, Tier
from tectum.gateway.prompts import Prompt
from tectum.gateway.units import UnitSupplier
from tectum.protocol import wire
from tectum.protocol.sampling import ChoiceToken, Sampling, Token
from tectum.runtime import rpc
from tectum.runtime.errors import RequestError, Unavailable
from tectum.v1.decode_pb2 import DecodeServiceGenerateRequest as ToDecode

# Far below the number of unread tokens at which decode pauses a request.
_ACKNOWLEDGE_EVERY = 128


@dataclass
class Usage:
    prompt_tokens: int
    video_frames: Sequence[int]
    completion_tokens: int = 0
    cached_tokens: int = 0


class Generation:
    """Enter it to start, and iterate for deltas. Leaving it, however early, frees everything."""

    def __init__(
        self,
        prompt: Prompt,
        sampling: Sampling,
        priority: int,
        readers: Sequence[ChoiceReader],
        pod: DecodePod,
        encoders: Tier[EncoderPod],
    ) -> None:
        self.prompt_token_ids: list[int] = prompt.plan.token_ids.tolist()
        self.prompt_text = prompt.text
        # Of every prompt token but the first, if asked for. Complete before the first delta.
        self.prompt_scores: list[Token] = []
        self.usage = Usage(len(self.prompt_token_ids), prompt.video_frames)
        self._pod = pod
        self._outbox: rpc.Outbox[ToDecode] = rpc.Outbox()
        # Bounded by decode, which pauses a request whose tokens are not acknowledged.
        self._received: asyncio.Queue[list[ChoiceToken] | Exception] = asyncio.Queue()
        self._supplier = UnitSupplier(
            prompt,
            encoders,
            pod.identity,
            lambda ready: self._outbox.send(ToDecode(ready=ready)),
            self._received.put_nowait,
        )
        self._open = dict(enumerate(readers))
        start = ToDecode.Start(
            plan=wire.plan_to_wire(prompt.plan),
            sampling=wire.sampling_to_wire(sampling),
            priority=priority,
        )
        self._outbox.send(ToDecode(start=start))

    @property
    def finished(self) -> bool:
        return not self._open

    async def __aenter__(self) -> Self:
        self._pod.requests += 1
        self._reader = asyncio.create_task(self._read())
        return self

    async def __aexit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._pod.requests -= 1
        self._reader.cancel()
        self._supplier.close()

    async def _read(self) -> None:
        call = self._pod.stub.Generate(self._outbox.messages())
        ending: Exception = RequestError("decode ended the stream before every choice had finished")
        try:
            async for response in call:
                match response.WhichOneof("step"):
                    case "need":
                        self._supplier.need(response.need.ticket, response.need.key)
                    case "settled":
                        self._supplier.settle(response.settled)
                    case "prompt_scores":
                        scores = map(wire.token_from_wire, response.prompt_scores.tokens)
                        self.prompt_scores += (scored.token for scored in scores)
                    case "tokens":
                        self.usage.cached_tokens = response.tokens.cached_tokens
                        self._received.put_nowait(
                            [*map(wire.token_from_wire, response.tokens.tokens)]
                        )
        except grpc.aio.AioRpcError as status:
            ending = rpc.error_from_status(status, "decode")
        except asyncio.CancelledError:
            ending = Unavailable("the decode pod shut down")  # Unread if it was we who cancelled.
        except Exception as error:
            ending = error
        call.cancel()
        self._outbox.close()
        self._received.put_nowait(ending)

    async def __aiter__(self) -> AsyncIterator[Delta]:
        unacknowledged = 0
        while self._open:
            tokens = await self._received.get()
            if isinstance(tokens, Exception):
                raise tokens
            for chosen in tokens:
                if chosen.choice in self._open:  # Decode runs on until it hears of a stop string.
                    yield self._delta(chosen)
            unacknowledged += len(tokens)
            if unacknowledged >= _ACKNOWLEDGE_EVERY:
                self._outbox.send(ToDecode(tokens_read=unacknowledged))
                unacknowledged = 0

    def _delta(self, chosen: ChoiceToken) -> Delta:
        delta = self._open[chosen.choice].read(chosen)
        if delta.finish:
            del self._open[chosen.choice]
            if not chosen.finish:
                self._outbox.send(ToDecode(stop_choice=chosen.choice))
        self.usage.completion_tokens += bool(delta.token)
        return delta
