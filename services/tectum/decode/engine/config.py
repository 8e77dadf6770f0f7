"""The sizes and limits that an engine runs with. `runner/sizing.py` derives them from the flags."""

from dataclasses import dataclass

from tectum.protocol.limits import DecodeLimits


@dataclass(frozen=True, slots=True)
class SpeculativeConfig:
    num_speculative_tokens: int
    prompt_lookup_min: int
    prompt_lookup_max: int
    # Drafts fill a step up to this many rows, and only a step that is at most half full.
    max_step_rows: int
    # How many tokens more than `prompt_lookup_min` must match, where a wrong guess is costly.
    caution: int = 0


@dataclass(frozen=True, slots=True)
class EngineConfig:
    limits: DecodeLimits  # The part that gateways are told, so that they can refuse early.
    num_swap_blocks: int
    max_queued_requests: int
    max_queued_bytes: int
    max_wait: float
    max_loras: int = 1
    max_unread_tokens: int = 1024
    speculative: SpeculativeConfig | None = None
    prefill_step_seconds: float = 0  # At 0, a step's time does not limit its tokens.
