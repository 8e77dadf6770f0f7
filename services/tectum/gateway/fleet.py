"""The pods behind this gateway: which are up, what they advertise, and which gets what."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Generic, TypeVar

import grpc

from tectum.protocol import wire
from tectum.protocol.digest import digest
from tectum.protocol.limits import DecodeLimits
from tectum.protocol.plan import Plan
from tectum.runtime import rpc
from tectum.runtime.errors import Unavailable
from tectum.runtime.settings import Settings
from tectum.v1 import decode_pb2, decode_pb2_grpc, encoder_pb2, encoder_pb2_grpc
from tectum.v1.common_pb2 import ModelIdentity

logger = logging.getLogger(__name__)

EMPTY_TIER_SECONDS = 30.0
_POLL_UP_SECONDS, _POLL_DOWN_SECONDS, _DESCRIBE_SECONDS = 3.0, 0.25, 5.0
# A prompt leaves the pod that has its prefix once another has this many fewer requests.
_AFFINITY_SLACK = 8
_AFFINITY_TOKENS = 64


class Pod(ABC):
    def __init__(self, address: str) -> None:
        self.address = address
        self.channel = rpc.internal_channel(address)
        self.up = False
        self.identity = ModelIdentity()

    @abstractmethod
    async def describe(self) -> ModelIdentity:
        """Ask the pod what it serves, and note its limits."""


class DecodePod(Pod):
    limits: DecodeLimits

    def __init__(self, address: str) -> None:
        super().__init__(address)
        self.stub = decode_pb2_grpc.DecodeServiceStub(self.channel)
        self.requests = 0
        self.adapters: Sequence[str] = ()

    async def describe(self) -> ModelIdentity:
        request = decode_pb2.DecodeServiceDescribeRequest()
        description = await self.stub.Describe(request, timeout=_DESCRIBE_SECONDS)
        self.limits = wire.limits_from_wire(description.limits)
        self.adapters = tuple(description.adapters)
        return description.model


class EncoderPod(Pod):
    cache_bytes: int

    def __init__(self, address: str) -> None:
        super().__init__(address)
        self.stub = encoder_pb2_grpc.EncoderServiceStub(self.channel)
        self.uploads = encoder_pb2_grpc.UploadServiceStub(self.channel)

    async def describe(self) -> ModelIdentity:
        request = encoder_pb2.EncoderServiceDescribeRequest()
        description = await self.stub.Describe(request, timeout=_DESCRIBE_SECONDS)
        self.cache_bytes = description.cache_bytes
        return description.model


P = TypeVar("P", bound=Pod)


class Tier(Generic[P]):
    def __init__(self, name: str, pods: Sequence[P], patience: float) -> None:
        self.name = name
        self.pods = pods
        self._patience = patience

    @property
    def seen(self) -> bool:
        """Whether any pod has ever been up."""
        return any(pod.identity.dtype for pod in self.pods)

    def up(self, identity: ModelIdentity | None = None) -> list[P]:
        return [p for p in self.pods if p.up and (identity is None or p.identity == identity)]

    async def wait_for_up(self, identity: ModelIdentity | None = None) -> list[P]:
        """A pod that is restarting is waited for; one that has never been seen is not."""
        give_up_at = asyncio.get_running_loop().time() + (self._patience if self.seen else 0)
        while not (pods := self.up(identity)):
            if self.up():
                raise Unavailable(
                    f"no {self.name} pod has the same weights and --dtype as the decode pod"
                )
            if asyncio.get_running_loop().time() >= give_up_at:
                raise Unavailable(f"no {self.name} pod is ready (--{self.name})")
            await asyncio.sleep(_POLL_DOWN_SECONDS)
        return pods


class Fleet:
    def __init__(self, settings: Settings, config_digest: bytes) -> None:
        patience = min(EMPTY_TIER_SECONDS, settings.max_wait)
        self.decoders = Tier("decode", [DecodePod(a) for a in settings.decode], patience)
        self.encoders = Tier("encoder", [EncoderPod(a) for a in settings.encoder], patience)
        self._config_digest = config_digest

    @property
    def ready(self) -> bool:
        """Losing every encoder leaves the gateway ready, because text is still served."""
        return bool(self.decoders.up()) and (self.encoders.seen or not self.encoders.pods)

    async def watch(self, on_change: Callable[[], Coroutine[Any, Any, None]]) -> None:
        pods: list[Pod] = [*self.decoders.pods, *self.encoders.pods]
        await asyncio.gather(*(self._watch(pod, on_change) for pod in pods))

    async def _watch(self, pod: Pod, on_change: Callable[[], Coroutine[Any, Any, None]]) -> None:
        reported = None
        while True:
            try:
                identity = await pod.describe()
            except grpc.aio.AioRpcError as error:
                # A slow answer is not an absence. Keepalive pings find a pod that is silent.
                if error.code() is not grpc.StatusCode.DEADLINE_EXCEEDED:
                    if pod.up:
                        logger.warning("lost %s: %s", pod.address, error.details())
                    pod.up = False
            else:
                pod.up = identity.config_digest == self._config_digest
                if pod.up:
                    pod.identity = identity
                elif identity != reported:
                    logger.error("%s serves another model, so it gets no work", pod.address)
                reported = identity
            await on_change()
            await asyncio.sleep(_POLL_UP_SECONDS if pod.up else _POLL_DOWN_SECONDS)


def by_preference(pods: Sequence[P], key: bytes) -> list[P]:
    """Rendezvous hashing: gateways agree without talking, and a new pod moves only its share."""
    return sorted(pods, key=lambda pod: digest(pod.address.encode(), key))


def pick_decoder(pods: Sequence[DecodePod], plan: Plan) -> DecodePod:
    first_unit = [unit.key for unit in plan.units[:1]]
    prefix = digest(plan.cache_salt, plan.token_ids[:_AFFINITY_TOKENS].tobytes(), *first_unit)
    busiest_allowed = min(pod.requests for pod in pods) + _AFFINITY_SLACK
    return next(pod for pod in by_preference(pods, prefix) if pod.requests < busiest_allowed)
