"""One request's answer: tokens in and deltas out, carried on at another pod if its own is lost."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from tectum.gateway.api.calls import Call
from tectum.gateway.fleet.membership import Fleet, Superseded
from tectum.gateway.fleet.placement import Placement
from tectum.gateway.fleet.pods import DecodePod
from tectum.gateway.generation.decode_stream import DecodeStream
from tectum.gateway.output.choices import Delta, OutputProcessor
from tectum.protocol import wire
from tectum.protocol.sampling import ChoiceToken, Token
from tectum.runtime.errors import Overloaded, PodLost, RequestError, Unavailable
from tectum.runtime.settings import Settings
from tectum.v1.decode_pb2 import DecodeServiceGenerateRequest as ToDecode
from tectum.v1.decode_pb2 import DecodeServiceGenerateResponse as FromDecode

logger = logging.getLogger(__name__)

# Far below the number of unread tokens at which decode pauses a request.
_ACKNOWLEDGE_EVERY = 128


@dataclass
class Usage:
    prompt_tokens: int
    video_frames: Sequence[int]
    completion_tokens: int = 0
    cached_tokens: int = 0


@dataclass(frozen=True)
class Job:
    placement: Placement
    priority: int
    media_seconds: float


class Generation:
    """Enter it to start, and iterate for deltas. Leaving it, however early, frees everything."""

    def __init__(
        self,
        job: Job,
        readers: Sequence[OutputProcessor],
        call: Call,
        fleet: Fleet,
        settings: Settings,
    ) -> None:
        prompt = job.placement.prompt
        self.prompt_token_ids: list[int] = prompt.plan.token_ids.tolist()
        self.prompt_text = prompt.text
        # Of every prompt token but the first, if asked for. Complete before the first delta.
        self.prompt_logprobs: list[Token] = []
        self.usage = Usage(len(self.prompt_token_ids), prompt.video_frames)
        self._job, self._call, self._fleet, self._settings = job, call, fleet, settings
        self._open = dict(enumerate(readers))
        # What each choice that decode has not finished has so far, read by the client or not.
        self._unfinished: dict[int, list[int]] = {choice: [] for choice in self._open}
        # Bounded by decode, which pauses a request whose tokens are not acknowledged.
        self._received: asyncio.Queue[list[ChoiceToken] | Exception] = asyncio.Queue()
        self._stream: DecodeStream | None = None
        self._tokens_at: float | None = None
        self._finishes: list[str] = []

    @property
    def finished(self) -> bool:
        return not self._open

    @property
    def _has_begun(self) -> bool:
        return self._tokens_at is not None

    async def __aenter__(self) -> Self:
        self._receiver = asyncio.create_task(self._receive_all())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._receiver.cancel()
        self._call.count_answer(
            self.usage.prompt_tokens, self.usage.completion_tokens, self._finishes
        )

    async def __aiter__(self) -> AsyncIterator[list[Delta]]:
        """The deltas that arrive together."""
        unacknowledged = 0
        while self._open:
            tokens = await self._received.get()
            if isinstance(tokens, Exception):
                raise tokens
            # Decode runs on until it hears of a stop string.
            if deltas := [self._delta(chosen) for chosen in tokens if chosen.choice in self._open]:
                yield deltas
            unacknowledged += len(tokens)
            if unacknowledged >= _ACKNOWLEDGE_EVERY:
                self._send(ToDecode(tokens_read=unacknowledged))
                unacknowledged = 0
        self._call.metrics.duration.observe(time.monotonic() - self._call.watched.began)

    def _delta(self, chosen: ChoiceToken) -> Delta:
        delta = self._open[chosen.choice].read(chosen)
        if delta.finish:
            del self._open[chosen.choice]
            self._finishes.append(delta.finish.value)
            if self._unfinished.pop(chosen.choice, None) is not None:
                self._send(ToDecode(stop_choice=chosen.choice))
        self.usage.completion_tokens += bool(delta.token)
        self._call.metrics.tokens["completion"] += bool(delta.token)
        return delta

    def _send(self, message: ToDecode) -> None:
        if self._stream:
            self._stream.send(message)

    async def _receive_all(self) -> None:
        try:
            await self._run_until_finished()
            raise RequestError("decode ended the stream before every choice had finished")
        except Exception as error:  # It is read only if some choice is still open.
            self._received.put_nowait(error)

    async def _run_until_finished(self) -> None:
        full: dict[DecodePod, Overloaded] = {}
        placement, losses, progress_at = self._job.placement, 0, time.monotonic()
        while self._unfinished:
            if (pod := await placement.choose(full, has_begun=self._has_begun)) is None:
                raise next(iter(full.values()))
            if not self._unfinished:
                return
            self._stream = DecodeStream(pod, self._start(), placement.prompt, self._fleet)
            try:
                await self._stream.run(self._receive)
                return
            except Overloaded as refusal:
                full[pod] = refusal
            except Superseded:
                if self._has_begun or time.monotonic() > progress_at + self._settings.max_wait:
                    raise
            except PodLost as loss:
                if (self._tokens_at or 0) > progress_at:
                    losses, progress_at = 0, time.monotonic()
                # A pod that never saw the request, or that is leaving anyway, is not its fault.
                losses += self._stream.was_accepted and not pod.draining
                self._call.metrics.failovers += self._stream.was_accepted
                self._check_retry(loss, losses, progress_at)
                logger.info("%s at %s; moving to another", loss, pod.address)

    def _check_retry(self, loss: PodLost, losses: int, progress_at: float) -> None:
        """A request that kills pods must not be offered to all of them."""
        settings = self._settings
        if losses > settings.max_failovers:
            raise Unavailable(
                f"{loss}; the request has lost {losses} pods with no new token, over the limit of "
                f"{settings.max_failovers} (--max-failovers)"
            )
        if time.monotonic() > progress_at + settings.max_wait:
            raise Unavailable(f"{loss}, with no progress for {settings.max_wait:g} s (--max-wait)")

    def _start(self) -> ToDecode.Start:
        """Draws depend only on seed, choice and position, so another pod draws the same tokens."""
        sampling, resumed = self._job.placement.sampling, []
        if self._tokens_at is None:  # Beam search sends nothing until it ends, so it starts again.
            self.prompt_logprobs.clear()
        else:
            sampling = replace(sampling, prompt_logprobs=None)
            resumed = [
                ToDecode.Resumed(choice=c, token_ids=ids) for c, ids in self._unfinished.items()
            ]
        return ToDecode.Start(
            plan=wire.plan_to_wire(self._job.placement.prompt.plan),
            sampling=wire.sampling_to_wire(sampling),
            priority=self._job.priority,
            resumed=resumed,
        )

    def _receive(self, response: FromDecode) -> None:
        self.prompt_logprobs += (
            wire.token_from_wire(t).token for t in response.prompt_scores.tokens
        )
        if not (tokens := [*map(wire.token_from_wire, response.tokens.tokens)]):
            return
        for chosen in tokens:
            if chosen.finish:
                self._unfinished.pop(chosen.choice, None)
            elif chosen.choice in self._unfinished:
                self._unfinished[chosen.choice].append(chosen.token.id)
        self._received.put_nowait(tokens)

        now, metrics = time.monotonic(), self._call.metrics
        if self._tokens_at is None:
            self.usage.cached_tokens, self._call.is_running = response.tokens.cached_tokens, True
            metrics.tokens["prompt"] += self.usage.prompt_tokens
            spent = response.tokens.phases
            phases = {
                "encode": spent.encode,
                "fetch": spent.fetch,
                "queue": spent.queue,
                "prefill": spent.prefill,
            }
            metrics.count_first_token(
                now - self._call.watched.began, phases | {"media": self._job.media_seconds}
            )
        else:
            steps = max(Counter(chosen.choice for chosen in tokens).values())
            for _ in range(steps):
                metrics.between_tokens.observe((now - self._tokens_at) / steps)
        self._tokens_at = now
