import asyncio
import time

import pytest

from tectum.gateway.api.timeouts import WriteDeadline
from tectum.runtime.errors import Unavailable
from tests.simulation.virtual_time import run_in_virtual_time


def test_each_write_has_the_whole_wait_and_the_time_between_writes_does_not_count():
    async def write():
        deadline = WriteDeadline(10)
        for pause in (0, 0, 25, 3):
            await asyncio.sleep(pause)
            await deadline.wait_for(asyncio.sleep(9))
        began = time.monotonic()
        with pytest.raises(Unavailable, match=r"10 s \(--max-wait\), waiting on client"):
            await deadline.wait_for(asyncio.sleep(11))
        assert (time.monotonic() - began, asyncio.current_task().cancelling()) == (10, 0)

    run_in_virtual_time(write())


def test_a_cancelled_write_is_not_taken_for_a_slow_client():
    async def write():
        async with asyncio.timeout(5):
            await WriteDeadline(10).wait_for(asyncio.sleep(20))

    with pytest.raises(TimeoutError):
        run_in_virtual_time(write())
