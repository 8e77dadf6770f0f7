"""The pauses between attempts to reconnect."""

import random

_FIRST_SECONDS = 0.5
_LONGEST_SECONDS = 10.0


class Backoff:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._seconds = _FIRST_SECONDS

    def next_pause(self) -> float:
        """Partly random, so that the watchers of one gateway do not all return at once."""
        pause = self._seconds * random.uniform(0.75, 1)
        self._seconds = min(2 * self._seconds, _LONGEST_SECONDS)
        return pause
