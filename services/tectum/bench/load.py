"""Sends prepared requests, from a fixed number of clients or at random arrivals."""

import asyncio
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tectum.bench.targets import Sample, Target
from tectum.bench.workloads import BenchRequest


@dataclass(frozen=True)
class LoadGenerator:
    target: Target
    timeout: float
    note_ending: Callable[[], None]

    async def send(self, request: BenchRequest, sent_at: float | None = None) -> Sample:
        sample = Sample(sent_at or time.perf_counter())
        try:
            async with asyncio.timeout(self.timeout):
                await self.target.ask(request, sample)
        except TimeoutError:
            sample.error = f"no whole answer in {self.timeout:g} s (--timeout)"
        sample.ended_at = time.perf_counter()
        self.note_ending()
        return sample

    async def at_concurrency(
        self, requests: Sequence[BenchRequest], clients: float
    ) -> list[Sample]:
        unsent = iter(requests)

        async def client() -> list[Sample]:
            return [await self.send(request) for request in unsent]

        by_client = await asyncio.gather(*(client() for _ in range(int(clients))))
        return [sample for samples in by_client for sample in samples]

    async def at_rate(self, requests: Sequence[BenchRequest], rate: float) -> list[Sample]:
        """A request counts from when it was due, so a slow server cannot slow its own test."""
        gaps = random.Random(0)  # The fixed seed gives every server the same Poisson arrivals.
        due = time.perf_counter()
        sending = []
        for request in requests:
            await asyncio.sleep(due - time.perf_counter())
            sending.append(asyncio.create_task(self.send(request, min(due, time.perf_counter()))))
            due += gaps.expovariate(rate)
        return await asyncio.gather(*sending)
