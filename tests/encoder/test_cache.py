import asyncio

import pytest
from prometheus_client import Histogram

from tectum.encoder.batcher import Batcher
from tectum.encoder.cache import CacheConfig, EncoderCache, Notice
from tectum.protocol.place import Place
from tectum.protocol.plan import Unit
from tectum.runtime.errors import InvalidRequest, Overloaded
from tectum.runtime.watchdog import Watchdog

A, B, C = (Unit(key, rows=4, nbytes=10) for key in (b"a", b"b", b"c"))
PLACE = Place(0)


class Encoder:
    def __init__(self, capacity=20, **config):
        self.now, self.latest = 0, {}
        config = CacheConfig(capacity, lease_seconds=5, **config)
        self.cache = EncoderCache(config, lambda: self.now, self.latest.__setitem__)

    def compute(self, unit):
        lease = self.cache.acquire(unit, PLACE)
        self.cache.supply(lease, "pixels")
        assert self.cache.take_batch(4) == [(unit, "pixels")]
        self.cache.store(unit.key, unit.key.upper())
        self.cache.check()
        return lease

    def is_cached(self, unit):
        return self.cache.fetch(unit.key, 0) is not None


def test_concurrent_duplicates_send_pixels_once_and_are_computed_once():
    encoder = Encoder()
    first, second = encoder.cache.acquire(A, PLACE), encoder.cache.acquire(A, PLACE)
    assert encoder.latest == {first: Notice.SEND_PIXELS}
    encoder.cache.supply(first, "pixels")
    encoder.cache.take_batch(4)
    encoder.cache.store(A.key, b"A")
    assert encoder.latest == {first: Notice.READY, second: Notice.READY}
    assert (encoder.cache.misses, encoder.cache.hits) == (1, 1)


def test_another_holder_is_asked_when_the_first_never_sends_pixels():
    encoder = Encoder()
    first, second = encoder.cache.acquire(A, PLACE), encoder.cache.acquire(A, PLACE)
    encoder.now = 5
    encoder.cache.expire()
    assert encoder.latest == {first: Notice.ENDED, second: Notice.SEND_PIXELS}


def test_the_least_recently_used_unit_is_evicted():
    encoder = Encoder()
    for unit in (A, B):
        assert encoder.cache.fetch(unit.key, encoder.compute(unit)) == unit.key.upper()
    encoder.cache.release(encoder.cache.acquire(A, PLACE))
    encoder.compute(C)
    assert [encoder.is_cached(unit) for unit in (A, B, C)] == [True, False, True]


@pytest.mark.parametrize("ending", ["fetch", "release", "expire"])
def test_a_pinned_unit_stays_until_its_lease_ends(ending):
    encoder = Encoder(capacity=10)
    pin, waiting = encoder.compute(A), encoder.cache.acquire(B, PLACE)
    assert waiting not in encoder.latest
    encoder.now = 5
    arguments = {"fetch": (A.key, pin), "release": (pin,), "expire": ()}[ending]
    getattr(encoder.cache, ending)(*arguments)
    assert encoder.latest[waiting] is Notice.SEND_PIXELS
    assert encoder.cache.peak == 10


def test_a_unit_that_nobody_wants_any_more_is_not_computed():
    encoder = Encoder()
    lease = encoder.cache.acquire(A, PLACE)
    encoder.cache.supply(lease, "pixels")
    encoder.cache.release(lease)
    assert (encoder.cache.take_batch(4), encoder.cache.used) == ([], 0)


def test_a_unit_larger_than_the_cache_and_one_lease_too_many_are_refused():
    cache = Encoder(capacity=10, max_leases=1).cache
    with pytest.raises(InvalidRequest, match=r"11 bytes.*10 \(--encoder-cache-bytes\)"):
        cache.acquire(Unit(b"large", 1, 11), PLACE)
    cache.acquire(A, PLACE)
    with pytest.raises(Overloaded):
        cache.acquire(A, PLACE)


def test_units_are_batched_and_a_bad_one_fails_alone():
    encoder, batches = Encoder(capacity=100), []

    def encode(units):
        batches.append(units)
        yield [b"%d" % (6 // pixels) for pixels in units]

    async def run():
        batcher = Batcher(
            encoder.cache, encode, 8, Watchdog(60), Histogram("seconds", "", registry=None)
        )
        leases = [encoder.cache.acquire(unit, PLACE) for unit in (A, B, C)]
        for lease, pixels in zip(leases, (0, 2, 3), strict=True):
            batcher.supply(lease, pixels)
        running = asyncio.create_task(batcher.run())
        while encoder.cache.misses < 2:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        running.cancel()
        return [encoder.latest[lease] for lease in leases]

    failure, *others = asyncio.run(run())
    assert batches == [[0, 2], [0], [2], [3]]
    assert "ZeroDivisionError" in str(failure)
    assert others == [Notice.READY] * 2
    assert (encoder.cache.fetch(B.key, 0), encoder.cache.used) == (b"3", 20)


def test_a_fetch_counts_as_progress_only_if_others_may_be_waiting_for_its_lease():
    encoder = Encoder(max_leases=2)
    cache, leases = encoder.cache, [encoder.compute(A)]
    leases.append(cache.acquire(A, PLACE))
    assert [(cache.fetch(A.key, lease), cache.turnovers) for lease in leases] == [(b"A", 1)] * 2
