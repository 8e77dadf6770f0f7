"""What `tectum status` shows: every pod's own account of itself."""

import asyncio

import grpc

from tectum.gateway.api.admission import Admission
from tectum.gateway.api.siblings import Siblings, Topic
from tectum.gateway.fleet.membership import Fleet
from tectum.gateway.fleet.pods import RemotePod
from tectum.v1.inference_pb2 import PodStatus

_TIMEOUT_SECONDS = 1


def own_status(address: str, admission: Admission, fleet: Fleet) -> PodStatus:
    return PodStatus(
        role="gateway",
        address=address,
        state="ready" if fleet.ready else "not ready",
        load=admission.num_open,
        running=admission.num_running,
        waiting=admission.stalls.listing(),
    )


async def gather_status(address: str, siblings: Siblings, fleet: Fleet) -> list[PodStatus]:
    """Each of the gateway's processes has a row."""
    gateways = [
        PodStatus.FromString(answer)
        if answer
        else PodStatus(role="gateway", address=address, state="not answering")
        for answer in await siblings.ask_all(Topic.STATUS)
    ]
    others = [
        _status_of(pod, role=tier.name)
        for tier in (fleet.encoders, fleet.decoders)
        for pod in tier.pods.values()
    ]
    return [*gateways, *await asyncio.gather(*others)]


async def _status_of(pod: RemotePod, *, role: str) -> PodStatus:
    state_before = pod.state
    try:
        status = await pod.status(_TIMEOUT_SECONDS)
        status.state = pod.state
    except (grpc.aio.AioRpcError, grpc.aio.UsageError):
        status = PodStatus(state="not answering" if state_before == "ready" else state_before)
    status.role = role
    status.address = pod.address
    return status
