"""Runs the tower on whatever units have pixels, from any request, and expires leases."""

import asyncio
import time
import traceback
from collections.abc import Callable, Sequence

from prometheus_client import Histogram

from tectum.encoder.cache import EncoderCache
from tectum.protocol.plan import Pixels, Unit
from tectum.runtime.errors import as_request_error
from tectum.runtime.watchdog import Watchdog

Encode = Callable[[Sequence[Pixels]], Sequence[bytes]]


class Batcher:
    def __init__(
        self,
        cache: EncoderCache,
        encode: Encode,
        batch_rows: int,
        watchdog: Watchdog,
        seconds: Histogram,
    ) -> None:
        self._cache = cache
        self._encode = encode
        self._batch_rows = batch_rows
        self._watchdog = watchdog
        self._seconds = seconds
        self._supplied = asyncio.Event()

    def supply(self, lease: int, pixels: Pixels) -> None:
        self._cache.supply(lease, pixels)
        self._supplied.set()

    async def run(self) -> None:
        await asyncio.gather(self._encode_forever(), self._expire_forever())

    async def _encode_forever(self) -> None:
        while await self._supplied.wait():
            self._supplied.clear()
            while batch := self._cache.take_batch(self._batch_rows):
                await self._run(batch)

    async def _run(self, batch: list[tuple[Unit, Pixels]]) -> None:
        try:
            with self._watchdog.step(), self._seconds.time():
                embeddings = await asyncio.to_thread(self._encode, [pixels for _, pixels in batch])
        except Exception as error:
            if len(batch) == 1:
                unit, _ = batch[0]
                self._watchdog.failed(unit.key, error)
                self._cache.fail(unit.key, as_request_error(error, "encoding"))
                return
            # Either memory ran out or one unit is bad, and halving the batch deals with both. The
            # traceback's frames still hold the batch's tensors, so they are cleared first.
            traceback.clear_frames(error.__traceback__)
            await self._run(batch[: len(batch) // 2])
            await self._run(batch[len(batch) // 2 :])
            return
        self._watchdog.succeeded()
        for (unit, _), embedding in zip(batch, embeddings, strict=True):
            self._cache.store(unit.key, embedding)

    async def _expire_forever(self) -> None:
        while True:
            # A lease given out during the sleep cannot be due before the sleep ends.
            expiry = self._cache.next_expiry()
            lifetime = self._cache.config.lease_seconds
            await asyncio.sleep(lifetime if expiry is None else expiry - time.monotonic())
            self._cache.expire()
