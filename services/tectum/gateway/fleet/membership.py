"""The pods behind this gateway, kept up to date by asking each of them in turn."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

import grpc

from tectum.gateway.fleet.pods import UNHEALTHY, DecodePod, EncoderPod, RemotePod
from tectum.runtime.errors import Unavailable
from tectum.runtime.settings import Settings
from tectum.v1.common_pb2 import ModelIdentity

logger = logging.getLogger(__name__)

_POLL_IDLE_SECONDS, _POLL_BUSY_SECONDS, _POLL_DOWN_SECONDS, _WAIT_SECONDS = 3.0, 0.5, 0.25, 0.05

P = TypeVar("P", bound=RemotePod)


class Superseded(Unavailable):
    """The last encoder with a request's weights has left, and pods with other weights serve."""


class Tier(Generic[P]):
    def __init__(self, name: str, new_pod: Callable[[str], P], config_digest: bytes) -> None:
        self.name = name
        self.pods: dict[str, P] = {}
        self.new_pod = new_pod
        self._config_digest = config_digest

    def loaded(self, identity: ModelIdentity | None = None) -> list[P]:
        """Those that are up with this gateway's model, whether or not they may get work."""
        ours = (
            p
            for p in self.pods.values()
            if p.up and p.identity.config_digest == self._config_digest
        )
        return [pod for pod in ours if identity is None or pod.identity == identity]

    def available(self, identity: ModelIdentity | None = None) -> list[P]:
        """A silent pod may only be slow, so it is used when there is no other."""
        pods = [pod for pod in self.loaded(identity) if pod.listed_ready and not pod.draining]
        return [pod for pod in pods if not pod.problem] or pods


class Fleet:
    def __init__(self, settings: Settings, config_digest: bytes) -> None:
        self.decoders = Tier("decode", lambda a: DecodePod(a, settings), config_digest)
        self.encoders = Tier("encoder", lambda a: EncoderPod(a, settings), config_digest)
        self.changed = asyncio.Event()
        self.max_failovers = settings.max_failovers
        self._settings = settings
        self._config_digest = config_digest
        self._watchers: set[asyncio.Task[None]] = set()
        self._could_decode_since: float | None = None
        self._saw_an_encoder = False

    @property
    def ready(self) -> bool:
        """A new gateway waits a while for an encoder. Without one it still serves text."""
        if not self.decoders.available():
            return False
        self._could_decode_since = self._could_decode_since or time.monotonic()
        self._saw_an_encoder |= bool(self.encoders.available())
        has_waited = time.monotonic() > self._could_decode_since + self._settings.empty_tier_wait
        return self._saw_an_encoder or has_waited or not self.encoders.pods

    def reported_problem(self) -> str:
        """What a pod has said is wrong with it. Silence does not count: it may only be busy."""
        pods: list[RemotePod] = [*self.decoders.loaded(), *self.encoders.loaded()]
        return next((pod.problem for pod in pods if pod.problem.startswith(UNHEALTHY)), "")

    def update(self, tier: Tier[P], ready_by_address: Mapping[str, bool]) -> None:
        """Pods that have left get no new work, and keep their calls until those end."""
        for address in tier.pods.keys() - ready_by_address.keys():
            del tier.pods[address]
        for address, ready in ready_by_address.items():
            if address not in tier.pods:
                tier.pods[address] = tier.new_pod(address)
                watcher = asyncio.create_task(self._watch(tier, tier.pods[address]))
                self._watchers.add(watcher)
                watcher.add_done_callback(self._watchers.discard)
            tier.pods[address].listed_ready = ready
        self.changed.set()

    async def wait_for(
        self, tier: Tier[P], find: Callable[[], list[P]], lack: Callable[[], str] = lambda: ""
    ) -> list[P]:
        """A tier may be restarting, so it is waited for, unless it was given no pods at all."""
        patience = min(self._settings.empty_tier_wait, self._settings.max_wait)
        give_up_at = time.monotonic() + patience * bool(tier.pods or self._settings.discovery)
        while not (pods := find()):
            if time.monotonic() >= give_up_at:
                raise Unavailable(
                    f"{lack() or f'no {tier.name} pod is ready'} (--{tier.name}, --empty-tier-wait)"
                )
            await asyncio.sleep(_WAIT_SECONDS)
        return pods

    def paired_decoders(self) -> list[DecodePod]:
        """Those that are available, and have an available encoder with the same weights."""
        identities = {pod.identity.SerializeToString() for pod in self.encoders.available()}
        return [
            p for p in self.decoders.available() if p.identity.SerializeToString() in identities
        ]

    async def decoders_for(self, adapter: str, *, with_encoder: bool) -> list[DecodePod]:
        """Those that can serve a request now: a pod is of use for media only beside an encoder."""

        def with_adapter() -> list[DecodePod]:
            return [p for p in self.decoders.available() if not adapter or adapter in p.adapters]

        def paired() -> list[DecodePod]:
            return [p for p in self.paired_decoders() if not adapter or adapter in p.adapters]

        def lack() -> str:
            if not with_adapter():
                unloaded = f"no decode pod has loaded the adapter {adapter!r}"
                return unloaded if self.decoders.available() else "no decode pod is ready"
            if self.encoders.available():
                return "no encoder pod has the same weights and --dtype as a decode pod"
            return "no encoder pod is ready"

        if with_encoder and not self.encoders.pods:
            await self.wait_for(self.encoders, self.encoders.available)
        return await self.wait_for(self.decoders, paired if with_encoder else with_adapter, lack)

    async def encoders_for(self, identity: ModelIdentity) -> list[EncoderPod]:
        """For a running request, which may still need the last encoder with its weights."""

        def find() -> list[EncoderPod]:
            pods = self.encoders.available(identity) or self.encoders.loaded(identity)
            if not pods and self.paired_decoders():
                raise Superseded("the model's weights were replaced while this request ran")
            return pods

        return await self.wait_for(self.encoders, find)

    async def _watch(self, tier: Tier[P], pod: P) -> None:
        while tier.pods.get(pod.address) is pod or pod.is_in_use:
            pod.recheck.clear()
            before = (pod.state, pod.identity)
            await self._probe(tier, pod)
            if (pod.state, pod.identity) != before:
                self._log_change(tier, pod)
            if pod.problem and any(not other.problem for other in tier.available(pod.identity)):
                pod.abandon_calls()
            self.changed.set()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(pod.recheck.wait(), self._poll_seconds(pod))
        await pod.channel.close()

    def _poll_seconds(self, pod: RemotePod) -> float:
        if pod.state != "ready":
            return _POLL_DOWN_SECONDS
        return _POLL_BUSY_SECONDS if pod.load else _POLL_IDLE_SECONDS

    async def _probe(self, tier: Tier[P], pod: P) -> None:
        try:
            await pod.describe(self._may_serve(tier, pod), self._settings.pod_timeout)
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                pod.problem = f"silent for {self._settings.pod_timeout:g} s (--pod-timeout)"
            else:
                pod.up, pod.problem = False, ""
        pod.was_asked = True

    def _may_serve(self, tier: Tier[P], pod: P) -> bool:
        """A pod with new weights stays unready until the other tier has a pod with them too.

        Kubernetes then removes no old pod before a whole new pair is serving.
        """
        if pod not in tier.loaded() or not all(p.was_asked for p in tier.pods.values()):
            return False
        other = self.encoders if tier is self.decoders else self.decoders
        replaces = any(p.up and p.identity != pod.identity for p in tier.pods.values())
        return not replaces or not other.pods or bool(other.loaded(pod.identity))

    def _log_change(self, tier: Tier[P], pod: P) -> None:
        if pod.up and pod.identity.config_digest != self._config_digest:
            logger.error("%s serves another model, so it gets no work", pod.address)
        else:
            level = logging.WARNING if pod.problem or pod.state == "down" else logging.INFO
            logger.log(level, "%s %s is %s", tier.name, pod.address, pod.state)
