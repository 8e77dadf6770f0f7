"""How tokens are chosen, and the tokens that come back."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

from tectum.protocol.pooling import Pooling


@dataclass(frozen=True, slots=True)
class Sampling:
    """Validated settings, with every default filled in."""

    max_tokens: int
    n: int = 1  # Choices, or beams.
    temperature: float = 1.0
    top_k: int = 0  # 0 keeps every token.
    top_p: float = 1.0
    seed: int = 0
    top_logprobs: int | None = None  # None asks for no logprobs at all.
    stop_token_ids: frozenset[int] = frozenset()
    use_beam_search: bool = False
    length_penalty: float = 1.0
    min_tokens: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    grammar: str = ""
    prompt_logprobs: int | None = None  # Like top_logprobs, for the prompt's tokens.
    pooling: Pooling | None = None  # If set, the prompt gives a vector, and no token.

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @property
    def needs_logits_processors(self) -> bool:
        return bool(self.has_penalties or self.min_tokens or self.logit_bias or self.grammar)


class Finish(enum.Enum):
    STOP = "stop"
    LENGTH = "length"
    TOOL_CALLS = "tool_calls"  # The gateway's name for a stop after calls.


@dataclass(frozen=True, slots=True)
class Token:
    """Logprobs are the model's own, before penalties, grammars and temperature."""

    id: int
    logprob: float = 0.0
    alternatives: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True, slots=True)
class ChoiceToken:
    choice: int
    token: Token
    finish: Finish | None


def finish_after(token_id: int, generated: int, sampling: Sampling) -> Finish | None:
    """Why a choice ends with this token, its `generated`th, if it does."""
    if token_id in sampling.stop_token_ids:
        return Finish.STOP
    return Finish.LENGTH if generated >= sampling.max_tokens else None
