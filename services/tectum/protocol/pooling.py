"""What a request that generates nothing wants of its prompt: one vector."""

import enum
from dataclasses import dataclass


class PoolingMode(enum.StrEnum):
    """How the prompt's rows become one, under the names that sentence-transformers uses."""

    LAST = "lasttoken"
    FIRST = "cls"
    MAX = "max"
    MEAN = "mean"
    MEAN_SQRT_LENGTH = "mean_sqrt_len_tokens"
    WEIGHTED_MEAN = "weightedmean"  # Each row weighs its place in the prompt, counted from 1.


@dataclass(frozen=True, slots=True)
class Pooling:
    mode: PoolingMode = PoolingMode.LAST
    # If there are any, a row is these tokens' logits, and not its hidden state after the last norm.
    logit_token_ids: tuple[int, ...] = ()

    def rows(self, prompt_length: int) -> range:
        """Those that are read. The rows before them may come from the prefix cache."""
        if self.mode is PoolingMode.LAST:
            return range(prompt_length - 1, prompt_length)
        return range(1 if self.mode is PoolingMode.FIRST else prompt_length)
