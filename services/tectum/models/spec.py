"""A model's shape, and the one adapter that reads it from a transformers config."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tectum.models.checkpoint import Checkpoint
from tectum.runtime.errors import StartupError


@dataclass(frozen=True)
class RotarySpec:
    frequencies: NDArray[np.float32]
    # The axis of the plan's positions that turns each frequency. M-RoPE spreads them over three.
    axis_of_frequency: NDArray[np.intp]

    @property
    def axes(self) -> int:
        return int(self.axis_of_frequency.max()) + 1


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    max_positions: int
    attention_bias: bool
    mlp_bias: bool
    tied_embeddings: bool
    rotary: RotarySpec


@dataclass(frozen=True)
class MediaSpec:
    # Values in a row of a unit's embedding. Deepstack features would widen it past hidden_size.
    embedding_width: int
    largest_unit_rows: int


@dataclass(frozen=True)
class ModelSpec:
    decoder: DecoderSpec
    media: MediaSpec | None = None

    def embedding_row_bytes(self, dtype: str) -> int:
        width = self.media.embedding_width if self.media else 0
        return width * (4 if dtype == "float32" else 2)


def read_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """config.json as transformers understands it: defaults filled in, old names renamed."""
    from transformers import AutoConfig  # Slow, and `serve` itself never needs it.

    try:
        config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False).to_dict()
    except Exception as error:
        raise StartupError(f"cannot read {checkpoint.folder / 'config.json'}: {error}") from None
    if config.get("quantization_config"):
        raise StartupError("the checkpoint is quantized, which is not supported")
    return dict(config)


def require_setting(config: dict[str, Any], name: str, *supported: object) -> None:
    if config[name] not in supported:
        choices = ", ".join(map(repr, supported))
        raise StartupError(f"the model's {name} is {config[name]!r}; supported: {choices}")


def llama_spec(config: dict[str, Any], *, tied_embeddings: bool) -> DecoderSpec:
    require_setting(config, "model_type", "llama")
    require_setting(config, "hidden_act", "silu")
    frequencies = _rotary_frequencies(config["rope_parameters"], config["head_dim"])
    return DecoderSpec(
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        intermediate_size=config["intermediate_size"],
        layers=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        kv_heads=config["num_key_value_heads"],
        head_size=config["head_dim"],
        norm_epsilon=config["rms_norm_eps"],
        max_positions=config["max_position_embeddings"],
        attention_bias=config["attention_bias"],
        mlp_bias=config["mlp_bias"],
        tied_embeddings=tied_embeddings,
        rotary=RotarySpec(frequencies, np.zeros(len(frequencies), dtype=np.intp)),
    )


def _rotary_frequencies(rope: dict[str, Any], head_size: int) -> NDArray[np.float32]:
    require_setting(rope, "rope_type", "default", "linear", "llama3")
    # Rounded to float32 at the same points as in training; an ulp here grows with the position.
    periods = (rope["rope_theta"] ** (np.arange(0, head_size, 2) / head_size)).astype(np.float32)
    frequencies: NDArray[np.float32] = np.reciprocal(periods)
    if rope["rope_type"] == "linear":
        frequencies /= rope["factor"]
    elif rope["rope_type"] == "llama3":
        # Frequencies that turned often in the original context stay; slow ones are stretched.
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = np.clip((turns - low) / (high - low), 0, 1)
        frequencies *= kept + (1 - kept) / rope["factor"]
    return frequencies
