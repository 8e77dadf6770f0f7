"""Holds a gateway's worker in the middle of a video, for as long as the file in HOLD exists."""

import os
import time
from pathlib import Path

from tectum.encoder.batcher import Batcher
from tectum.gateway.media.caches import ProcessorCache
from tectum.gateway.media.jobs import NewPixels

# The gateway hears of the units before this one. The worker has decoded three more at most.
HELD_AT = 10


def answer_when_released(self, message, answer=ProcessorCache._answer):
    hold = Path(os.environ["HOLD"])
    if isinstance(message, NewPixels) and message.index == HELD_AT and hold.exists():
        hold.with_suffix(".reached").touch()
        while hold.exists():
            time.sleep(0.01)
    return answer(self, message)


def patch():
    ProcessorCache._answer = answer_when_released
    # From its start, an encoder reports a rate at which every unit shows in a gateway's backlog.
    Batcher.seconds_per_row = 1.0
