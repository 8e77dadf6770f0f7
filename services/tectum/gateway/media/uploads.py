"""Uploaded files live on encoder pods, so that a handle works through any gateway."""

import secrets
from collections.abc import AsyncIterator

import grpc

from tectum.gateway.fleet.membership import Fleet
from tectum.gateway.fleet.routing import by_preference
from tectum.gateway.media.sources import UPLOAD_SCHEME, CountBytes
from tectum.protocol import wire
from tectum.runtime import rpc
from tectum.runtime.errors import InvalidRequest, NotFound, RequestError, quoted
from tectum.v1.encoder_pb2 import GetUploadRequest, PutUploadRequest

_TRANSFER_SECONDS = 60


class Uploads:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._tier = fleet.encoders

    async def put(self, data: bytes) -> tuple[str, float]:
        """A URL for the file, and the seconds for which it is kept."""
        if not data:
            raise InvalidRequest("the file is empty")
        name = secrets.token_hex(16)

        async def chunks() -> AsyncIterator[PutUploadRequest]:
            for chunk in wire.chunks(data):
                yield PutUploadRequest(name=name, size=len(data), data=chunk)

        pod = by_preference(
            await self._fleet.wait_for(self._tier, self._tier.available), name.encode()
        )[0]
        try:
            stored = await pod.uploads.PutUpload(chunks(), timeout=_TRANSFER_SECONDS)
        except grpc.aio.AioRpcError as status:
            raise rpc.error_from_status(status, "encoder") from None
        return UPLOAD_SCHEME + name, stored.seconds_kept

    async def get(self, name: str, count_bytes: CountBytes) -> bytes:
        failure: RequestError = InvalidRequest(
            f"the upload {quoted(name)} is unknown, or has expired (--upload-seconds)"
        )
        # Its owner comes first, unless pods have been added since.
        for pod in by_preference(
            await self._fleet.wait_for(self._tier, self._tier.loaded), name.encode()
        ):
            call, chunks = (
                pod.uploads.GetUpload(GetUploadRequest(name=name[:64]), timeout=_TRANSFER_SECONDS),
                [],
            )
            try:
                async for chunk in call:
                    count_bytes(len(chunk.data))
                    chunks.append(chunk.data)
                return b"".join(chunks)
            except grpc.aio.AioRpcError as status:
                if not isinstance(error := rpc.error_from_status(status, "encoder"), NotFound):
                    failure = error
            finally:
                call.cancel()
        raise failure
