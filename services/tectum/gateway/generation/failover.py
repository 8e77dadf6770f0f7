"""Runs one prompt on a decode pod, and moves it to another if that one is lost or full."""

import asyncio
import logging
import math
import time
from abc import ABC, abstractmethod

from tectum.gateway.context import RequestContext
from tectum.gateway.fleet.membership import Fleet
from tectum.gateway.fleet.pods import DecodePod
from tectum.gateway.fleet.rollout import Superseded
from tectum.gateway.generation.decode_stream import DecodeStream
from tectum.gateway.generation.placement import Placement
from tectum.protocol import wire
from tectum.runtime.errors import Overloaded, PodLost, Unavailable
from tectum.runtime.settings import Settings
from tectum.v1.decode_pb2 import DecodeServiceGenerateRequest as ToDecode
from tectum.v1.decode_pb2 import DecodeServiceGenerateResponse as FromDecode

logger = logging.getLogger(__name__)

_RETRY_FULL_PODS_SECONDS = 1.0
_RETRY_UNACCEPTED_SECONDS = 0.05


class RunningRequest(ABC):
    def __init__(
        self,
        placement: Placement,
        context: RequestContext,
        fleet: Fleet,
        settings: Settings,
        *,
        was_admitted: bool,
    ) -> None:
        """Once a pod has had it, or may have had another prompt of its call, it is admitted.

        From then on it waits for room, instead of being refused.
        """
        self._placement = placement
        self._context = context
        self._metrics = context.metrics
        self._fleet = fleet
        self._settings = settings
        self._was_admitted = was_admitted
        self._stream: DecodeStream | None = None
        self._last_token_at: float | None = None

    @property
    @abstractmethod
    def _needs_decode(self) -> bool: ...

    @abstractmethod
    async def _receive(self, response: FromDecode) -> None: ...

    @abstractmethod
    def _receive_tokens(self, tokens: wire.TokenColumns) -> None:
        """Tokens after the first may come this way instead."""

    @property
    def _has_tokens(self) -> bool:
        return self._last_token_at is not None

    async def _run_with_failover(self) -> None:
        refusals: dict[DecodePod, Overloaded] = {}
        losses = 0  # The pods lost since the last token.
        failing_since = math.inf  # While no pod has even accepted the request.
        while self._needs_decode:
            pod = await self._placement.choose(refusals, has_tokens=self._has_tokens)
            if pod is None:
                await self._wait_for_room(refusals)
                continue
            if not self._needs_decode:  # Stop strings have ended every choice during the wait.
                return
            stream = self._stream = DecodeStream(
                pod,
                self._start_message(),
                self._placement.prompt,
                self._context,
                self._fleet,
                identity=self._placement.identity,
                max_failovers=self._settings.max_failovers,
                receive_tokens=self._receive_tokens,
                early=self._placement.early,
            )
            last_token_before = self._last_token_at
            try:
                with self._context.running_on(pod):
                    await stream.run(self._receive)
                return
            except Overloaded as refusal:
                refusals[pod] = refusal
                failing_since = math.inf
            except Superseded:
                if self._has_tokens:
                    raise
                # It starts again on the new weights. Only another rollout can bring it back here.
                self._was_admitted = True
                failing_since = math.inf
            except PodLost as loss:
                if self._last_token_at != last_token_before:
                    losses = 0
                if stream.was_accepted:
                    self._was_admitted = True
                    self._metrics.failovers += 1
                    failing_since = math.inf
                    if not pod.draining:  # A pod that was leaving anyway is not held against it.
                        losses += 1
                else:  # The pod never saw the request.
                    failing_since = min(failing_since, time.monotonic())
                    await asyncio.sleep(_RETRY_UNACCEPTED_SECONDS)
                self._check_may_retry(loss, losses, failing_since)
                logger.info("%s at %s; moving to another", loss, pod.address)
            finally:
                self._stream = None  # It refers back here, and a cycle would hold the files.

    async def _wait_for_room(self, refusals: dict[DecodePod, Overloaded]) -> None:
        """Every pod is full. A full queue always empties, by --max-wait if in no other way."""
        if not self._was_admitted:
            raise next(iter(refusals.values()))
        refusals.clear()
        with self._context.waiting("pod"):
            await asyncio.sleep(_RETRY_FULL_PODS_SECONDS)

    def _check_may_retry(self, loss: PodLost, losses: int, failing_since: float) -> None:
        """A request that kills pods must not be offered to all of them."""
        settings = self._settings
        if losses > settings.max_failovers:
            raise Unavailable(
                f"{loss}; the request has lost {losses} pods with no new token, over the limit of "
                f"{settings.max_failovers} (--max-failovers)"
            )
        if time.monotonic() > failing_since + settings.max_wait:
            raise Unavailable(f"{loss}, with no progress for {settings.max_wait:g} s (--max-wait)")

    def _start_message(self) -> ToDecode.Start:
        place = self._context.place
        return ToDecode.Start(
            plan=wire.plan_to_wire(self._placement.prompt.plan),
            sampling=wire.sampling_to_wire(self._placement.sampling),
            priority=place.priority,
            place=wire.place_to_wire(place, time.monotonic()),
            was_admitted=self._was_admitted,
            variant_digest=self._placement.variant_digest,
        )
