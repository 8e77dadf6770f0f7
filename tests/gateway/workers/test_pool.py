"""The pool on real worker processes."""

import asyncio
import gc
import mmap
import os
import threading
from functools import partial
from pathlib import Path

import psutil
import pytest

from tectum.gateway.workers.job import MAX_KEPT_BYTES, CpuLimit, Job
from tectum.gateway.workers.pool import SMALL_JOB_BYTES, WorkerPool
from tectum.gateway.workers.zygote import Zygote
from tectum.protocol.place import Place
from tectum.runtime.errors import InvalidRequest, Unavailable
from tests.support import worker_jobs
from tests.support.server import ROOT, eventually

GIB = 2**30
PHOTO_BYTES = 48 * 2**20


class Jobs:
    def __init__(self, zygote, max_wait=600):
        self.pool, self.zygote = WorkerPool(2, GIB + SMALL_JOB_BYTES, max_wait), zygote
        self.started, self.gates, self.tasks = [], {}, {}

    def run(self, function, tenant="", arrival=0, nbytes=0, **fields):
        job = Job("trying it", function, nbytes, **fields)
        return self.pool.run(job, self.zygote, Place(arrival, tenant=tenant, call=str(arrival)))

    async def add(self, name, **options):
        """A job that runs until `end` is called."""
        self.gates[name] = threading.Event()

        def answer(_):
            self.started.append(name)
            self.gates[name].wait(120)

        function = partial(worker_jobs.report_and_wait, name)
        running = self.run(function, arrival=len(self.gates), answer=answer, **options)
        self.tasks[name] = asyncio.create_task(running)
        await self.zygote.wait_until_ready()
        await asyncio.sleep(0.01)

    async def end(self, *names):
        for name in names:
            self.gates[name].set()
        await asyncio.gather(*(self.tasks[name] for name in names))

    async def wait_until_started(self, count):
        await asyncio.to_thread(eventually, lambda: len(self.started) >= count)
        return set(self.started)


@pytest.fixture(scope="module")
def zygote():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT))
        zygote = Zygote([worker_jobs.__name__])
        yield zygote
        zygote.close()


def test_a_small_job_passes_large_ones_and_the_reservations_stay_within_the_budget(zygote):
    async def run():
        jobs = Jobs(zygote)
        for number in range(8):
            await jobs.add(f"large {number}", memory=GIB * 2 // 3)
        await jobs.add("small")
        assert await jobs.wait_until_started(2) == {"large 0", "small"}
        assert jobs.pool.reserved_bytes == GIB * 2 // 3 + SMALL_JOB_BYTES
        await jobs.end(*jobs.tasks)
        assert [name for name in jobs.started if name != "small"] == [*jobs.tasks][:8]
        assert jobs.pool.reserved_bytes == 0

    asyncio.run(run())


def test_the_next_worker_goes_to_the_key_that_has_none(zygote):
    async def run():
        jobs = Jobs(zygote)
        for name in ("a 1", "a 2", "a 3", "a 4", "b 1"):
            await jobs.add(name, tenant=name[0], memory=GIB // 2)
        await jobs.end("a 1")
        assert await jobs.wait_until_started(3) == {"a 1", "a 2", "b 1"}
        await jobs.end(*jobs.tasks)

    asyncio.run(run())


def test_a_key_with_many_jobs_gives_up_the_express_lane_and_its_job_queues_again(zygote):
    async def run():
        jobs = Jobs(zygote)
        for name in ("a 1", "a 2"):
            await jobs.add(name, tenant="a")
        endless = asyncio.create_task(jobs.run(worker_jobs.block, tenant="a"))
        await asyncio.sleep(0.01)
        assert jobs.pool.reserved_bytes == 3 * SMALL_JOB_BYTES
        await jobs.add("b 1", tenant="b")
        await asyncio.wait_for(jobs.end("b 1"), 60)
        assert jobs.pool.num_waiting == 1
        assert endless.cancel()
        await jobs.end(*jobs.tasks)

    asyncio.run(run())


def test_a_job_is_held_to_its_reservation_and_run_again_with_a_larger_one(zygote):
    attempts = []
    allocate = partial(worker_jobs.allocate, GIB // 2)
    assert asyncio.run(Jobs(zygote).run(allocate, answer=attempts.append)) == GIB // 2
    assert len(attempts) == 2
    with pytest.raises(InvalidRequest, match=r"more than the 1GiB .*--gateway-memory-bytes"):
        asyncio.run(Jobs(zygote).run(partial(worker_jobs.allocate, 2 * GIB)))


def test_a_shared_array_arrives_uncopied_and_leaves_no_descriptor_open(zygote):
    def open_files():
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        links = [link for p in family for link in Path(f"/proc/{p.pid}/fd").iterdir()]
        return sum("tectum-pixels" in os.path.realpath(link) for link in links)

    before = open_files()
    whole, part = asyncio.run(Jobs(zygote).run(partial(worker_jobs.share, 5)))
    assert (range(5) == whole.T).all()
    assert (part.T == [1, 2]).all()
    assert open_files() > before
    del whole, part
    gc.collect()
    eventually(lambda: open_files() <= before)


def test_a_shared_array_counts_against_the_reservation(zygote):
    share = partial(worker_jobs.share, 512)
    with pytest.raises(InvalidRequest, match="more than the 192MiB"):
        asyncio.run(Jobs(zygote).run(share, most_memory=SMALL_JOB_BYTES))


@pytest.fixture
def no_job_is_long(monkeypatch):
    """Page faults can be slow enough to make a job long, and its worker is then not used again."""
    monkeypatch.setattr("tectum.gateway.workers.pool._SHORT_JOB_SECONDS", 600)


def after_image(jobs, nbytes, **fields):
    """The worker that has filled an image of so many bytes."""
    return psutil.Process(asyncio.run(jobs.run(partial(worker_jobs.fill_image, nbytes), **fields)))


def page_faults(process):
    return int(Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[7])


@pytest.mark.usefixtures("no_job_is_long")
def test_a_second_image_takes_the_memory_of_the_first(zygote):
    jobs = Jobs(zygote)
    worker = after_image(jobs, PHOTO_BYTES, keep_seconds=600)
    before = page_faults(worker)
    assert after_image(jobs, PHOTO_BYTES, keep_seconds=600) == worker
    assert page_faults(worker) - before < PHOTO_BYTES // mmap.PAGESIZE // 10


@pytest.mark.parametrize(
    ("nbytes", "keep_seconds"), [(PHOTO_BYTES, 0), (PHOTO_BYTES, 0.1), (2 * MAX_KEPT_BYTES, 600)]
)
@pytest.mark.usefixtures("no_job_is_long")
def test_a_worker_keeps_neither_too_much_memory_nor_for_too_long(zygote, nbytes, keep_seconds):
    worker = after_image(Jobs(zygote), 4096)
    at_rest = worker.memory_info().rss
    assert after_image(Jobs(zygote), nbytes, keep_seconds=keep_seconds) == worker
    eventually(lambda: worker.memory_info().rss < at_rest + PHOTO_BYTES // 4)


def test_an_idle_worker_that_keeps_memory_is_ended_when_jobs_need_the_room(zygote):
    async def run():
        jobs = Jobs(zygote)
        for name in "abc":
            await jobs.add(name, keep_seconds=600)
        await jobs.wait_until_started(3)
        await jobs.end(*"abc")
        keepers = [psutil.Process(jobs.tasks[name].result()) for name in "abc"]
        await jobs.add("large", memory=GIB)
        await jobs.wait_until_started(4)
        assert all(keeper.is_running() for keeper in keepers)
        await jobs.add("small")  # Now all the memory is reserved, and one keeper is idle.
        await asyncio.to_thread(eventually, lambda: sum(k.is_running() for k in keepers) == 2)
        await jobs.end("large", "small")

    asyncio.run(run())


def test_a_crash_costs_only_its_own_job(zygote):
    async def run():
        jobs = Jobs(zygote)
        await jobs.add("neighbour")
        with pytest.raises(InvalidRequest, match="trying it crashed a worker"):
            await jobs.run(worker_jobs.crash, most_memory=GIB // 2)
        await jobs.end("neighbour")

    asyncio.run(run())


@pytest.mark.parametrize("function", [worker_jobs.spin, worker_jobs.block])
def test_a_job_that_gets_nowhere_is_ended(zygote, function):
    with pytest.raises(Unavailable, match=r"0.3 s \(--max-wait\)"):
        asyncio.run(Jobs(zygote, max_wait=0.3).run(function))


@pytest.mark.parametrize(
    "function",
    [worker_jobs.spin, partial(worker_jobs.compute, 0.06)],
    ids=["endless", "ended before the first check"],
)
def test_a_job_over_its_processor_time_is_refused(zygote, function):
    with pytest.raises(InvalidRequest, match=r"over 0.02 s of processor time \(--flag\)"):
        asyncio.run(Jobs(zygote).run(function, cpu_limit=CpuLimit(0.02, "--flag")))


def test_a_worker_is_killed_when_its_caller_leaves(zygote):
    async def run():
        pids = []
        running = asyncio.create_task(Jobs(zygote).run(worker_jobs.spin, answer=pids.append))
        worker = psutil.Process(*await asyncio.to_thread(eventually, lambda: pids))
        running.cancel()
        await asyncio.to_thread(eventually, lambda: not worker.is_running())

    asyncio.run(run())
