"""Fetches embeddings straight from the encoder that holds them."""

import logging

import grpc
from cachetools import LRUCache

from tectum.protocol.plan import Unit
from tectum.runtime import rpc
from tectum.v1 import encoder_pb2, encoder_pb2_grpc

logger = logging.getLogger(__name__)

_FETCH_SECONDS = 60
_MAX_CHANNELS = 256


class Fetcher:
    def __init__(self) -> None:
        # An evicted channel closes when its last call lets go of it.
        self._channels: LRUCache[str, grpc.aio.Channel] = LRUCache(_MAX_CHANNELS)

    async def fetch(self, address: str, unit: Unit, lease: int) -> bytearray | None:
        """The embedding, or None. A failure needs no handling: the engine asks again."""
        if address not in self._channels:
            self._channels[address] = rpc.internal_channel(address)
        stub = encoder_pb2_grpc.EncoderCacheServiceStub(self._channels[address])
        call = stub.Fetch(
            encoder_pb2.FetchRequest(key=unit.key, lease=lease), timeout=_FETCH_SECONDS
        )
        embedding = bytearray()
        try:
            async for chunk in call:
                embedding += chunk.data
                if len(embedding) > unit.nbytes:
                    break
        except grpc.aio.AioRpcError as error:
            logger.warning("fetching from %s failed: %s", address, error.details())
            return None
        finally:
            call.cancel()
        if len(embedding) != unit.nbytes:
            logger.warning("%s sent %d bytes, not %d", address, len(embedding), unit.nbytes)
            return None
        return embedding
