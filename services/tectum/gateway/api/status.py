"""What `tectum status` shows: every pod's own account of itself."""

import asyncio
import contextlib

import grpc

from tectum.gateway.api.calls import Calls
from tectum.gateway.fleet.membership import Fleet
from tectum.gateway.fleet.pods import RemotePod
from tectum.v1.inference_pb2 import PodStatus

_ANSWER_SECONDS = 1


async def gather_status(address: str, calls: Calls, fleet: Fleet) -> list[PodStatus]:
    own = PodStatus(
        role="gateway",
        address=address,
        state="ready" if fleet.ready else "not ready",
        load=calls.admission.requests,
        running=calls.running,
        waiting=calls.stalls.listing(),
    )
    pods: list[tuple[str, RemotePod]] = [
        (t.name, p) for t in (fleet.encoders, fleet.decoders) for p in t.pods.values()
    ]
    return [own, *await asyncio.gather(*(_status_of(*pod) for pod in pods))]


async def _status_of(role: str, pod: RemotePod) -> PodStatus:
    status, state = PodStatus(), "not answering" if pod.state == "ready" else pod.state
    with contextlib.suppress(grpc.aio.AioRpcError, grpc.aio.UsageError):
        status, state = await pod.status(_ANSWER_SECONDS), pod.state
    status.role, status.address, status.state = role, pod.address, state
    return status
