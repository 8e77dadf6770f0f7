"""When a stall is reported. The clock is virtual, so a busy machine changes nothing."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from tectum.runtime.stalls import StallWatch, Waiting, Watched
from tests.simulation.virtual_time import run_in_virtual_time

STALL_AFTER = 4
REMEDIES = {"step": "add cores", "client": "read on", "kv_blocks": "add memory"}
ADVANCES = None


async def reports_of(story):
    """The second and the reason of each span event. A story lists (what happens, for how long)."""
    reports, waiting = [], []

    def add_event(name, facts):
        reports.append((int(time.monotonic()), facts["tectum.wait.reason"]))

    watched = Watched(span=SimpleNamespace(add_event=add_event))
    watch = asyncio.create_task(StallWatch(STALL_AFTER, REMEDIES, lambda: waiting).run())
    advanced_at = time.monotonic()
    for reason, seconds in story:
        if reason is ADVANCES:
            waiting.clear()
            advanced_at = time.monotonic() + seconds
        else:
            waiting[:] = [Waiting(watched, reason, advanced_at, lambda: "it waits")]
        await asyncio.sleep(seconds)
    watch.cancel()
    return reports


STORIES = {
    "short waits are no stall": ([("client", 3.5), (ADVANCES, 0), ("client", 3)], []),
    "a long stall is reported once": ([("client", 60.5)], [(4, "client")]),
    "a request that advances may stall again": (
        [("client", 10.5), (ADVANCES, 0), ("client", 10)],
        [(4, "client"), (15, "client")],
    ),
    "a slow step does not hide what holds the request after it": (
        [("step", 5.5), ("kv_blocks", 10)],
        [(4, "step"), (6, "kv_blocks")],
    ),
    "reasons that take turns are each reported once": (
        [("step", 5.5), ("kv_blocks", 5), ("step", 5), ("kv_blocks", 5)],
        [(4, "step"), (6, "kv_blocks")],
    ),
}


@pytest.mark.parametrize(("story", "expected"), STORIES.values(), ids=STORIES)
def test_the_log_and_the_trace_report_each_stall_once(story, expected, caplog):
    assert run_in_virtual_time(reports_of(story)) == expected
    assert len(caplog.messages) == len(expected)
    for message, (_, reason) in zip(caplog.messages, expected, strict=True):
        assert message.endswith(f"on {reason}: it waits; {REMEDIES[reason]}")
