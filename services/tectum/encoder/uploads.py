"""UploadService: files that clients sent ahead of their requests, bounded in bytes and in time."""

import time
from collections.abc import AsyncIterator

from cachetools import TTLCache

from tectum.protocol import wire
from tectum.runtime import rpc
from tectum.runtime.errors import InvalidRequest, NotFound, Overloaded
from tectum.v1 import encoder_pb2, encoder_pb2_grpc

_OVERHEAD_BYTES = 1024  # Each file is charged this much more, which bounds their number too.


class UploadServicer(encoder_pb2_grpc.UploadServiceServicer):
    def __init__(self, capacity: int, seconds: float) -> None:
        self._files: TTLCache[str, bytearray] = TTLCache(
            capacity, seconds, time.monotonic, lambda data: len(data) + _OVERHEAD_BYTES
        )
        self._seconds = seconds
        self._arriving = 0

    @property
    def used(self) -> float:
        return self._files.currsize + self._arriving

    async def PutUpload(
        self, request_iterator: AsyncIterator[encoder_pb2.PutUploadRequest], context: rpc.Context
    ) -> encoder_pb2.PutUploadResponse:
        async with rpc.errors_as_status(context):
            first = await anext(request_iterator, encoder_pb2.PutUploadRequest())
            room = self._reserve(first.size)
            try:
                data = bytearray(first.data)
                while len(data) < first.size:
                    chunk = await anext(request_iterator, None)
                    if chunk is None:
                        break
                    data += chunk.data
            finally:
                self._arriving -= room
            if len(data) != first.size:
                raise InvalidRequest(f"an upload of {first.size} bytes came with {len(data)}")
            self._files[first.name] = data
        return encoder_pb2.PutUploadResponse(seconds_kept=self._seconds)

    async def GetUpload(  # type: ignore[override]  # It writes to the context rather than yield.
        self, request: encoder_pb2.GetUploadRequest, context: rpc.Context
    ) -> None:
        async with rpc.errors_as_status(context):
            if (data := self._files.get(request.name)) is None:
                raise NotFound("this encoder has no such upload")
            for chunk in wire.chunks(data):
                await context.write(encoder_pb2.GetUploadResponse(data=chunk))

    def _reserve(self, size: int) -> int:
        """A full store refuses new files. It never evicts one that it has promised to keep."""
        room = size + _OVERHEAD_BYTES
        capacity = int(self._files.maxsize)
        if room > capacity:
            raise InvalidRequest(
                f"the file has {size} bytes, too many for a store of {capacity} "
                "(--upload-store-bytes)"
            )
        if self.used + room > capacity:
            raise Overloaded(
                f"the upload store holds {int(self.used)} of {capacity} bytes, and has no room for "
                f"{size} more until some expire (--upload-store-bytes, --upload-seconds)"
            )
        self._arriving += room
        return room
