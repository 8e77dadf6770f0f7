"""What a gateway knows of one pod."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tectum.protocol import wire
from tectum.protocol.limits import DecodeLimits
from tectum.runtime import rpc
from tectum.runtime.settings import Settings
from tectum.v1 import decode_pb2, decode_pb2_grpc, encoder_pb2, encoder_pb2_grpc
from tectum.v1.common_pb2 import ModelIdentity, PodState
from tectum.v1.inference_pb2 import PodStatus

UNHEALTHY = "unhealthy: "


class RemotePod(ABC):
    def __init__(self, address: str, settings: Settings) -> None:
        self.address = address
        self.channel = rpc.internal_channel(address, settings)
        self.identity = ModelIdentity()
        self.was_asked = False
        self.up = False  # It has loaded, and its connection holds.
        self.problem = ""  # It is up, but silent or unhealthy.
        self.draining = False
        self.listed_ready = True  # What discovery says.
        self.recheck = asyncio.Event()
        self._calls: set[Callable[[], object]] = set()
        self._load_of_others = 0

    @property
    def load(self) -> int:
        """This gateway's own calls are known exactly, and other gateways' as of the last answer."""
        return len(self._calls) + self._load_of_others

    @property
    def is_in_use(self) -> bool:
        return bool(self._calls)

    @property
    def state(self) -> str:
        if not self.up or self.draining:
            return "draining" if self.draining else "down"
        return self.problem or ("ready" if self.listed_ready else "not ready")

    @contextmanager
    def serving(self, abandon: Callable[[], object]) -> Iterator[None]:
        """Count a call. `abandon` is called if the pod falls silent while another could serve."""
        self._calls.add(abandon)
        try:
            yield
        finally:
            self._calls.remove(abandon)

    def abandon_calls(self) -> None:
        for abandon in list(self._calls):
            abandon()

    def lost(self) -> None:
        """A call has failed, so give it no more until it has answered again."""
        self.up = False
        self.recheck.set()

    async def describe(self, may_serve: bool, seconds: float) -> None:
        calls = len(self._calls)
        self.identity, state = await self._describe(may_serve, seconds)
        self.up, self.draining = True, state.draining
        self.problem = state.problem and UNHEALTHY + state.problem
        self._load_of_others = max(0, state.load - max(calls, len(self._calls)))

    @abstractmethod
    async def _describe(
        self, may_serve: bool, seconds: float
    ) -> tuple[ModelIdentity, PodState]: ...

    @abstractmethod
    async def status(self, seconds: float) -> PodStatus: ...


class DecodePod(RemotePod):
    limits: DecodeLimits

    def __init__(self, address: str, settings: Settings) -> None:
        super().__init__(address, settings)
        self.stub = decode_pb2_grpc.DecodeServiceStub(self.channel)
        self.adapters: Sequence[str] = ()
        self.kv_usage = 0.0

    async def _describe(self, may_serve: bool, seconds: float) -> tuple[ModelIdentity, PodState]:
        request = decode_pb2.DecodeServiceDescribeRequest(may_serve=may_serve)
        answer = await self.stub.Describe(request, timeout=seconds)
        self.limits = wire.limits_from_wire(answer.limits)
        self.adapters, self.kv_usage = tuple(answer.adapters), answer.kv_usage
        return answer.model, answer.state

    async def status(self, seconds: float) -> PodStatus:
        return (
            await self.stub.Status(decode_pb2.DecodeServiceStatusRequest(), timeout=seconds)
        ).status


class EncoderPod(RemotePod):
    cache_bytes: int

    def __init__(self, address: str, settings: Settings) -> None:
        super().__init__(address, settings)
        self.stub = encoder_pb2_grpc.EncoderServiceStub(self.channel)
        self.uploads = encoder_pb2_grpc.UploadServiceStub(self.channel)

    async def _describe(self, may_serve: bool, seconds: float) -> tuple[ModelIdentity, PodState]:
        request = encoder_pb2.EncoderServiceDescribeRequest(may_serve=may_serve)
        answer = await self.stub.Describe(request, timeout=seconds)
        self.cache_bytes = answer.cache_bytes
        return answer.model, answer.state

    async def status(self, seconds: float) -> PodStatus:
        return (
            await self.stub.Status(encoder_pb2.EncoderServiceStatusRequest(), timeout=seconds)
        ).status
