"""Fetches embeddings straight from the encoder that holds them."""

import asyncio
import logging

import grpc
from cachetools import LRUCache

from tectum.protocol.plan import Unit
from tectum.runtime import rpc
from tectum.runtime.settings import Settings
from tectum.v1 import encoder_pb2, encoder_pb2_grpc

logger = logging.getLogger(__name__)

_MAX_CHANNELS = 256


class EmbeddingFetcher:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # An evicted channel closes when its last call lets go of it.
        self._channels: LRUCache[str, grpc.aio.Channel] = LRUCache(_MAX_CHANNELS)

    async def fetch(self, address: str, unit: Unit, lease: int) -> bytearray | None:
        """The embedding, or None. A failure needs no handling: the engine asks again."""
        if address not in self._channels:
            self._channels[address] = rpc.internal_channel(address, self._settings)
        stub = encoder_pb2_grpc.EncoderCacheServiceStub(self._channels[address])
        call = stub.Fetch(encoder_pb2.FetchRequest(key=unit.key, lease=lease))
        chunks = aiter(call)
        embedding = bytearray()
        try:
            while len(embedding) <= unit.nbytes:
                chunk = await asyncio.wait_for(anext(chunks, None), self._settings.pod_timeout)
                if chunk is None:
                    break
                embedding += chunk.data
        except (grpc.aio.AioRpcError, TimeoutError, asyncio.CancelledError) as error:
            if rpc.task_is_cancelled():
                raise
            reason = error.details() if isinstance(error, grpc.aio.AioRpcError) else "no answer"
            logger.warning("fetching from %s failed: %s", address, reason)
            return None
        finally:
            call.cancel()
        if len(embedding) != unit.nbytes:
            logger.warning("%s sent %d bytes, not %d", address, len(embedding), unit.nbytes)
            return None
        return embedding
