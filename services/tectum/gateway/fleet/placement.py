"""Which decode pod a request goes to, at first and after each loss."""

import asyncio
from collections.abc import Collection

from tectum.gateway.api.calls import Call
from tectum.gateway.fleet import routing
from tectum.gateway.fleet.membership import Fleet
from tectum.gateway.fleet.pods import DecodePod
from tectum.gateway.prompt.builder import Prompt
from tectum.protocol.sampling import Sampling
from tectum.runtime.errors import InvalidRequest
from tectum.v1.common_pb2 import ModelIdentity


class Placement:
    def __init__(
        self,
        prompt: Prompt,
        sampling: Sampling,
        identity: ModelIdentity,
        affinity_key: bytes,
        fleet: Fleet,
        call: Call,
    ) -> None:
        self.prompt = prompt  # Keyed for the weights of the pod that was chosen last.
        self.sampling = sampling
        self._identity = identity
        self._affinity_key = affinity_key
        self._fleet = fleet
        self._call = call

    async def choose(self, full: Collection[DecodePod], *, has_begun: bool) -> DecodePod | None:
        """A pod other than those that were full, or None if there is no other.

        One answer comes from one set of weights, but until it has begun, they may be new ones.
        """
        while True:
            with self._call.waiting("pod"):
                able = await self._fleet.wait_for(
                    self._fleet.decoders, self._able if has_begun else self._able_or_successors
                )
            if not (with_room := [pod for pod in able if pod not in full]):
                return None
            pod = routing.pick(with_room, self._affinity_key, routing.REQUEST_SLACK)
            if pod.identity == self._identity:
                return pod
            self._identity = pod.identity
            self.prompt = await asyncio.to_thread(self.prompt.for_weights, self._identity)

    def _able(self) -> list[DecodePod]:
        return [*filter(self._suits, self._fleet.decoders.available(self._identity))]

    def _able_or_successors(self) -> list[DecodePod]:
        able, has_media = self._able(), bool(self.prompt.plan.units)
        if able and (not has_media or self._fleet.encoders.loaded(self._identity)):
            return able
        others = self._fleet.paired_decoders() if has_media else self._fleet.decoders.available()
        return [*filter(self._suits, others)] if others else able

    def _suits(self, pod: DecodePod) -> bool:
        plan = self.prompt.plan
        try:
            pod.limits.check(plan, self.sampling)
        except InvalidRequest:
            return False
        return not plan.adapter or plan.adapter in pod.adapters
