"""Which decode pod a request goes to, at first and after each failover."""

import asyncio
from collections.abc import Collection

from tectum.gateway.context import RequestContext
from tectum.gateway.fleet import routing
from tectum.gateway.fleet.pods import DecodePod
from tectum.gateway.fleet.rollout import RolloutPolicy
from tectum.gateway.generation.early_encoding import EarlyEncoding
from tectum.gateway.prompt.prompt import Prompt
from tectum.protocol.digest import digest
from tectum.protocol.plan import Plan
from tectum.protocol.sampling import Sampling
from tectum.runtime.errors import InvalidRequest
from tectum.v1.common_pb2 import ModelIdentity


class Placement:
    def __init__(
        self,
        prompt: Prompt,
        sampling: Sampling,
        *,
        identity: ModelIdentity,
        affinity_key: bytes,
        rollout: RolloutPolicy,
        context: RequestContext,
        early: EarlyEncoding | None = None,
    ) -> None:
        self.prompt = prompt  # Its unit keys are for the weights of the pod that was chosen last.
        self.sampling = sampling
        self.early = early
        self.identity = identity  # Those weights, and the kind of encoder that the keys name.
        # That pod's digest of its weights as it runs them, or empty if it is too old to give one.
        self.variant_digest = b""
        self._affinity_key = affinity_key
        self._rollout = rollout
        self._context = context

    async def choose(self, full: Collection[DecodePod], *, has_tokens: bool) -> DecodePod | None:
        """A pod other than those whose queues were full, or None if there is no other."""
        while True:
            with self._context.waiting("pod"):
                candidates = await self._candidates(has_tokens=has_tokens)
            with_room = [pod for pod in candidates if pod not in full]
            if not with_room:
                return None
            pod = routing.pick(with_room, self._affinity_key, routing.REQUEST_SLACK)
            identity = self._rollout.identity_for(pod, self.identity)
            if has_tokens or identity == self.identity:
                variant = self._variant_of(pod)
                if variant or not has_tokens:  # A begun answer keeps its digest on an older pod.
                    self.variant_digest = variant
                return pod
            # Other weights can change the size of embeddings, so the pods are checked once more.
            self.identity = identity
            self.prompt = await asyncio.to_thread(self.prompt.for_weights, self.identity)

    async def _candidates(self, *, has_tokens: bool) -> list[DecodePod]:
        if has_tokens:
            return await self._rollout.decoders_after_first_token(
                self.identity, self._can_resume_on
            )
        return await self._rollout.decoders_before_first_token(
            self.identity, self._can_run_on, has_media=bool(self.prompt.plan.units)
        )

    def _variant_of(self, pod: DecodePod) -> bytes:
        return pod.variant_digests.get(self.prompt.plan.adapter, b"")

    def _can_resume_on(self, pod: DecodePod) -> bool:
        """Where either pod is too old to say how it runs its weights, they are taken to agree."""
        variant = self._variant_of(pod)
        differs = variant and self.variant_digest and variant != self.variant_digest
        return not differs and self._can_run_on(pod)

    def _can_run_on(self, pod: DecodePod) -> bool:
        try:
            pod.limits.check(self.prompt.plan, self.sampling)
        except InvalidRequest:
            return False
        return pod.has_adapter(self.prompt.plan.adapter)


def affinity_key(opening: bytes, plan: Plan) -> bytes:
    """The routing key that brings a request to the pod whose prefix cache is likeliest to help.

    It is the same for every turn of a conversation, and for every question about one picture.
    """
    units = plan.units
    return digest(plan.cache_salt, plan.adapter.encode(), units[0].key if units else opening)
