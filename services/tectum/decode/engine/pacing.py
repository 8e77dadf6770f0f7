"""Sizes the steps that have prefills by their measured time, so that running streams stay smooth.

What a token costs depends on the model, the processor, the context, and whatever else shares the
cores, such as an encoder. So no fixed number of tokens would do.
"""

import math

# However slow the streams' own steps are, a prefill may make them this many times as long. So it
# always gets most of the time.
_SLOWDOWN = 3
_FEWEST_PREFILL_TOKENS = 16
# A step's budget grows with both estimates, and one odd step must not cause a long pause. So they
# fall at once, but rise by at most these factors.
_MOST_RATE_GROWTH, _MOST_DECODE_GROWTH = 1.5, 1.05


class PrefillPacer:
    def __init__(self, step_seconds: float, max_num_batched_tokens: int) -> None:
        self._step_seconds = step_seconds
        self._most_tokens = max_num_batched_tokens
        self._decode_seconds = 0.0  # Of steps that have only decodes.
        self._tokens_per_second = math.inf  # Of steps with prefills.

    def step_tokens(self, decodes: int, prefills: int) -> int:
        """The token budget of a step, if so many sequences want to decode and to prefill."""
        if not decodes or not self._step_seconds:
            return self._most_tokens
        # Small chunks also delay the prompts, which counts for more when those are the majority.
        allowed = self._step_seconds * (2 if prefills > decodes else 1)
        seconds = max(allowed, _SLOWDOWN * self._decode_seconds)
        # A decode's row costs at least as much as a prefill's. That bounds the slowdown even on a
        # server so busy that it never has a step of decodes alone to measure.
        fewest = max(decodes + _FEWEST_PREFILL_TOKENS, _SLOWDOWN * decodes)
        return int(min(max(seconds * self._tokens_per_second, fewest), self._most_tokens))

    def note_step(self, tokens: int, seconds: float, *, had_prefill: bool) -> None:
        if not tokens or seconds <= 0:
            return
        if had_prefill:
            most = _MOST_RATE_GROWTH * self._tokens_per_second
            self._tokens_per_second = min(tokens / seconds, most)
        else:
            self._decode_seconds = min(
                seconds, _MOST_DECODE_GROWTH * self._decode_seconds or seconds
            )
