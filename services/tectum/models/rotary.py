"""The rotary embedding (RoPE): its frequencies and their scaling, from rope_parameters."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class RotarySpec:
    frequencies: NDArray[np.float32]  # transformers' and vLLM's inv_freq.
    # The axis of the plan's positions that turns each frequency. M-RoPE spreads them over three.
    axis_of_frequency: NDArray[np.intp]
    amplitude: float = 1.0  # Multiplies cos and sin: YaRN's attention_factor, or mscale.

    @property
    def axes(self) -> int:
        return int(self.axis_of_frequency.max()) + 1


def inverse_frequencies(theta: float, size: int) -> NDArray[np.float32]:
    # Rounded to float32 at the same points as in training; an ulp here grows with the position.
    return np.reciprocal((theta ** (np.arange(0, size, 2) / size)).astype(np.float32))


def rotary_spec(rope: dict[str, Any], head_size: int) -> RotarySpec:
    frequencies = inverse_frequencies(rope["rope_theta"], head_size)
    amplitude = 1.0
    match rope["rope_type"]:
        case "linear":
            frequencies /= rope["factor"]
        case "proportional":
            # Only the fastest frequencies turn. Unlike in a partial rotation, they are spaced and
            # their features are paired as if the whole head turned.
            frequencies[int(rope.get("partial_rotary_factor", 1) * head_size // 2) :] = 0
            frequencies /= rope.get("factor", 1)
        case "llama3":
            # Frequencies that turned often in the original context stay; slow ones are stretched.
            turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            kept = np.clip((turns - low) / (high - low), 0, 1)
            frequencies *= kept + (1 - kept) / rope["factor"]
        case "yarn":
            kept = _kept_by_yarn(rope, head_size)
            frequencies *= kept + (1 - kept) / rope["factor"]
            amplitude = rope.get("attention_factor") or 1 + 0.1 * math.log(max(1, rope["factor"]))
    return RotarySpec(frequencies, np.zeros(len(frequencies), dtype=np.intp), amplitude)


def context_length(rope: dict[str, Any], max_position_embeddings: int) -> int:
    """Linear and YaRN scaling stretch the context past what the config calls its maximum."""
    match rope["rope_type"]:
        case "linear":
            return int(max_position_embeddings * rope["factor"])
        case "yarn":
            return int(rope["original_max_position_embeddings"] * rope["factor"])
    return max_position_embeddings


def _kept_by_yarn(rope: dict[str, Any], head_size: int) -> NDArray[np.float32]:
    """For each frequency, 1 if YaRN leaves it alone, down to 0 if it is fully interpolated."""

    def index_that_turns(times: float) -> float:
        period = rope["original_max_position_embeddings"] / (2 * math.pi * times)
        return head_size / 2 * math.log(period, rope["rope_theta"])

    first = max(0, math.floor(index_that_turns(rope.get("beta_fast") or 32)))
    last = min(head_size - 1, math.ceil(index_that_turns(rope.get("beta_slow") or 1)))
    ramp = (np.arange(head_size // 2, dtype=np.float32) - first) / max(last - first, 0.001)
    return np.asarray(1 - np.clip(ramp, 0, 1), dtype=np.float32)
