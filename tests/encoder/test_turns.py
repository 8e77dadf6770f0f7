"""Whose units the tower takes, as gateways ask for them four at a time."""

import asyncio
import threading
from collections import Counter

import pytest
from prometheus_client import Histogram

from tectum.encoder.batcher import Batcher
from tectum.encoder.cache import CacheConfig, EncoderCache, Notice
from tectum.protocol.place import Place
from tectum.protocol.plan import Unit
from tectum.runtime.watchdog import Watchdog


class Tower:
    """Pixels arrive one batch after they are asked for, as they do over a network."""

    def __init__(self):
        self.notices, self.unasked, self.owners, self.silent = [], {}, {}, set()
        self.encoded = []  # The call of each unit, in the order of encoding.
        self.cache = EncoderCache(CacheConfig(10**6), lambda: 0, lambda *n: self.notices.append(n))

    def add(self, call, units, arrival, tenant="", gateway="", content=None):
        keys = (f"{content or call} {number}".encode() for number in range(units))
        place = Place(arrival, tenant=tenant, call=call)
        self.unasked[call] = ((Unit(key, 64, 1), place, gateway) for key in keys)
        for _ in range(4):
            self.ask(call)

    def ask(self, call):
        if arguments := next(self.unasked[call], None):
            self.owners[self.cache.acquire(*arguments)] = call

    def run(self, batches):
        for _ in range(batches):
            batch = self.cache.take_batch(64)
            while self.notices:
                lease, notice = self.notices.pop(0)
                call = self.owners[lease]
                if notice is Notice.SEND_PIXELS and call not in self.silent:
                    self.cache.supply(lease, call)
                elif notice is Notice.READY and call not in self.silent:
                    self.cache.release(lease)
                    self.ask(call)
            for unit, call in batch:
                self.cache.store(unit.key, b"embedding")
                self.encoded.append(call)
            self.cache.check()
        return Counter(self.encoded)


@pytest.mark.parametrize("reach_the_encoder", [range(16), range(15, -1, -1)])
def test_of_sixteen_photos_the_first_takes_half_as_long_again_as_alone_at_most(reach_the_encoder):
    tower = Tower()
    for number in reach_the_encoder:
        tower.add(f"photo {number}", 17, arrival=number)
    assert tower.run(1 + 17 * 3 // 2)["photo 0"] == 17
    assert set(tower.run(16 * 17).values()) == {17}


def test_a_small_image_does_not_wait_for_earlier_videos():
    tower = Tower()
    for number in range(8):
        tower.add(f"video {number}", 1000, arrival=number)
    tower.run(100)
    tower.add("image", 1, arrival=100)
    assert tower.run(6)["image"] == 1


def test_a_later_key_gets_an_eighth_of_the_tower_however_many_calls_an_earlier_one_has():
    tower = Tower()
    for number in range(50):
        tower.add(f"heavy {number}", 100, arrival=number, tenant="heavy")
    tower.add("light", 100, arrival=100, tenant="light")
    assert tower.run(200)["light"] >= 25


@pytest.mark.parametrize("content", ["stopped 0", "its own"])
def test_a_gateway_that_sends_no_pixels_holds_up_no_other(content):
    tower = Tower()
    for number in range(20):
        tower.silent.add(f"stopped {number}")
        tower.add(f"stopped {number}", 17, arrival=number, gateway="stopped")
    tower.add("image", 17, arrival=100, gateway="working", content=content)
    assert tower.run(25) == {"image": 17}


def test_a_gateway_that_is_slow_with_earlier_pixels_is_still_asked_for_a_small_image():
    tower = Tower()
    for number in range(20):
        tower.add(f"video {number}", 1000, arrival=number, tenant="heavy")
    tower.run(100)
    tower.silent = {f"video {number}" for number in range(20)}
    tower.run(40)
    tower.add("image", 1, arrival=100, tenant="light")
    assert tower.run(3)["image"] == 1


def run_large_unit(interfere):
    """The tower's steps while a unit of five blocks runs, and `interfere` acts during its first."""
    steps, has_begun, may_go_on = [], threading.Event(), threading.Event()
    cache = EncoderCache(CacheConfig(100), lambda: 0, lambda *_: None)

    def encode(units):
        for _ in range(5 if units == ["large"] else 0):
            has_begun.set()
            may_go_on.wait()
            steps.append("block")
            yield None
        steps.extend(units)
        yield [b"embedding"]

    async def run():
        batcher = Batcher(cache, encode, 8, Watchdog(60), Histogram("seconds", "", registry=None))
        lease = cache.acquire(Unit(b"large", 1000, 1), Place(0, call="large"))
        batcher.supply(lease, "large")
        running = asyncio.create_task(batcher.run())
        await asyncio.to_thread(has_begun.wait)
        interfere(cache, batcher, lease)
        await asyncio.sleep(0.5)  # The small units' share is a part of this block's time.
        may_go_on.set()
        while cache.queued_units:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        running.cancel()

    asyncio.run(run())
    return steps


def test_a_small_unit_runs_between_two_blocks_of_a_large_one():
    def add_small(cache, batcher, _):
        batcher.supply(cache.acquire(Unit(b"small", 4, 1), Place(1, call="small")), "small")

    assert run_large_unit(add_small) == ["block", "small", *["block"] * 4, "large"]


def test_a_large_unit_stops_at_the_next_block_when_its_client_leaves():
    assert run_large_unit(lambda cache, _, lease: cache.release(lease)) == ["block"]
