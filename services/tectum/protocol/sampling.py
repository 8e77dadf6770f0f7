"""How tokens are chosen, and the tokens that come back."""

import enum
from dataclasses import dataclass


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


class Finish(enum.Enum):
    STOP = "stop"
    LENGTH = "length"


@dataclass(frozen=True, slots=True)
class Token:
    """Logprobs are the model's own, before temperature, top-k and top-p."""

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
