"""What the engine tells the gateway about a request."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tectum.decode.engine.wait_reasons import WaitReason
from tectum.protocol.sampling import ChoiceToken, Token
from tectum.runtime.errors import RequestError


@dataclass(frozen=True, slots=True)
class Need:
    """Room is reserved for this unit. Repeated, with the same ticket, until it arrives."""

    request_id: int
    ticket: int
    key: bytes


@dataclass(frozen=True, slots=True)
class Settled:
    """The unit arrived or its room was revoked, so any work on this ticket can stop."""

    request_id: int
    ticket: int


@dataclass(slots=True)  # A step makes hundreds, and a frozen one is three times as slow to make.
class Tokens:
    request_id: int
    tokens: list[ChoiceToken]
    cached_tokens: int  # Of the prompt, found in the prefix cache.
    are_first: bool = False


@dataclass(frozen=True, slots=True)
class PromptLogprobs:
    """The logprobs of the prompt's next tokens, from its second on."""

    request_id: int
    tokens: tuple[Token, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Pooled:
    """The whole answer of a request that generates nothing."""

    request_id: int
    vector: NDArray[np.float32]
    cached_tokens: int


@dataclass(frozen=True, slots=True)
class Waits:
    """The request has begun to wait for this reason, or to run if there is none."""

    request_id: int
    reason: WaitReason | None
    since: float


@dataclass(frozen=True, slots=True)
class Ended:
    """The last event of every request."""

    request_id: int
    error: RequestError | None


Event = Need | Settled | PromptLogprobs | Tokens | Pooled | Waits | Ended
