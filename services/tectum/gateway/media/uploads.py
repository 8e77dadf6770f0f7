"""Uploaded files are kept on encoder pods, so that an upload's URL works through any gateway."""

import secrets
from collections.abc import AsyncIterator

import grpc

from tectum.gateway.context import CountBytes
from tectum.gateway.fleet import routing
from tectum.gateway.fleet.pods import EncoderPod
from tectum.gateway.fleet.tier import Tier
from tectum.protocol import wire
from tectum.runtime import rpc
from tectum.runtime.errors import InvalidRequest, NotFound, RequestError, quoted
from tectum.runtime.threads import join_bytes
from tectum.v1.encoder_pb2 import GetUploadRequest, PutUploadRequest

UPLOAD_SCHEME = "upload:"
_TRANSFER_SECONDS = 60
_MAX_NAME_LENGTH = 64


class Uploads:
    def __init__(self, encoders: Tier[EncoderPod]) -> None:
        self._encoders = encoders

    async def put(self, data: bytes) -> tuple[str, float]:
        """A URL for the file, and the seconds for which it is kept."""
        if not data:
            raise InvalidRequest("the file is empty")
        name = secrets.token_hex(16)
        pods = await self._encoders.wait_for(self._encoders.available)
        owner = routing.by_preference(pods, name.encode())[0]
        try:
            stored = await owner.uploads.PutUpload(_chunks(name, data), timeout=_TRANSFER_SECONDS)
        except grpc.aio.AioRpcError as status:
            raise rpc.error_from_status(status, "encoder") from None
        return UPLOAD_SCHEME + name, stored.seconds_kept

    async def get(self, name: str, count_bytes: CountBytes) -> bytes:
        failure: RequestError = InvalidRequest(
            f"the upload {quoted(name)} is unknown, or has expired (--upload-seconds)"
        )
        pods = await self._encoders.wait_for(self._encoders.loaded)
        # The first pod has the file, unless pods were added after the upload. So all are asked.
        for pod in routing.by_preference(pods, name.encode()):
            try:
                return await _download(pod, name, count_bytes)
            except grpc.aio.AioRpcError as status:
                error = rpc.error_from_status(status, "encoder")
                if not isinstance(error, NotFound):
                    failure = error
        raise failure


async def _chunks(name: str, data: bytes) -> AsyncIterator[PutUploadRequest]:
    for chunk in wire.chunks(data):
        yield PutUploadRequest(name=name, size=len(data), data=chunk)


async def _download(pod: EncoderPod, name: str, count_bytes: CountBytes) -> bytes:
    request = GetUploadRequest(name=name[:_MAX_NAME_LENGTH])
    call = pod.uploads.GetUpload(request, timeout=_TRANSFER_SECONDS)
    chunks = []
    try:
        async for chunk in call:
            count_bytes(len(chunk.data))
            chunks.append(chunk.data)
    finally:
        call.cancel()
    return await join_bytes(chunks)
