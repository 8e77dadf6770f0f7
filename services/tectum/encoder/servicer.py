"""EncoderService and EncoderCacheService. Both run on the event loop, which owns the cache."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable

import numpy as np

from tectum.encoder.batcher import Batcher, Encode
from tectum.encoder.cache import CacheConfig, EncoderCache, Notice
from tectum.protocol import wire
from tectum.protocol.plan import Pixels, Unit
from tectum.runtime import rpc
from tectum.runtime.errors import InvalidRequest, NotFound, RequestError
from tectum.v1 import encoder_pb2, encoder_pb2_grpc
from tectum.v1.common_pb2 import ModelIdentity
from tectum.v1.encoder_pb2 import EncodeRequest, EncodeResponse

Notices = asyncio.Queue[Notice | RequestError]


class EncoderServicer(
    encoder_pb2_grpc.EncoderServiceServicer, encoder_pb2_grpc.EncoderCacheServiceServicer
):
    def __init__(
        self,
        identity: ModelIdentity,
        config: CacheConfig,
        *,
        row_bytes: int,
        batch_rows: int,
        rows_for: Callable[[tuple[int, int, int], tuple[int, ...]], int | None],
        encode: Encode,
    ) -> None:
        self.cache = EncoderCache(config, time.monotonic, self._notify)
        self.batcher = Batcher(self.cache, encode, batch_rows)
        self._identity = identity
        self._row_bytes = row_bytes
        self._rows_for = rows_for
        self._notices: dict[int, Notices] = {}  # At most three for each lease.

    def _notices_of(self, lease: int) -> Notices:
        return self._notices.setdefault(lease, asyncio.Queue())

    def _notify(self, lease: int, notice: Notice | RequestError) -> None:
        self._notices_of(lease).put_nowait(notice)

    async def Describe(
        self, request: encoder_pb2.EncoderServiceDescribeRequest, context: rpc.Context
    ) -> encoder_pb2.EncoderServiceDescribeResponse:
        return encoder_pb2.EncoderServiceDescribeResponse(
            model=self._identity, cache_bytes=self.cache.config.capacity
        )

    async def Encode(  # type: ignore[override]  # It writes to the context rather than yield.
        self, request_iterator: AsyncIterator[EncodeRequest], context: rpc.Context
    ) -> None:
        async with rpc.errors_as_status(context):
            first = await anext(request_iterator, None)
            if first is None or not first.HasField("unit"):
                raise InvalidRequest("the first message must name a unit")
            unit = wire.unit_from_wire(first.unit, self._row_bytes)
            lease = self.cache.acquire(unit)
            notices = self._notices_of(lease)
            try:
                while (notice := await notices.get()) is not Notice.ENDED:
                    if isinstance(notice, RequestError):
                        raise notice
                    if notice is Notice.READY:
                        await context.write(EncodeResponse(lease=lease))
                    else:
                        await context.write(EncodeResponse(send_pixels=EncodeResponse.SendPixels()))
                        await self._receive_pixels(request_iterator, unit, lease)
            finally:
                self.cache.release(lease)
                del self._notices[lease]

    async def _receive_pixels(
        self, requests: AsyncIterator[EncodeRequest], unit: Unit, lease: int
    ) -> None:
        data = bytearray()
        async for request in requests:
            chunk = request.pixels
            shape, layout = (chunk.frames, chunk.height, chunk.width), tuple(chunk.layout)
            size = chunk.frames * chunk.height * chunk.width * 3
            data += chunk.data
            if self._rows_for(shape, layout) != unit.rows or len(data) > size:
                raise InvalidRequest(
                    f"{len(data)} bytes of {shape} pixels do not make a unit of {unit.rows} rows"
                )
            if len(data) == size:
                rgb = np.frombuffer(data, np.uint8).reshape(*shape, 3)
                self.batcher.supply(lease, Pixels(rgb, layout))
                return
        raise InvalidRequest("the stream ended before the unit's pixels did")

    async def Fetch(  # type: ignore[override]
        self, request: encoder_pb2.FetchRequest, context: rpc.Context
    ) -> None:
        async with rpc.errors_as_status(context):
            embedding = self.cache.fetch(request.key, request.lease)
            if embedding is None:
                raise NotFound("the unit is not in this encoder's cache")
            for data in wire.chunks(embedding):
                await context.write(encoder_pb2.FetchResponse(data=data))
