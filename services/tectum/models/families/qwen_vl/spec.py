from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.spec import (
    CLIP_MEAN,
    CLIP_STD,
    MediaSpec,
    ModelSpec,
    TowerSpec,
    llama_spec,
    read_config,
    read_processor,
    require_setting,
    tower_spec,
)
from tectum.runtime.errors import StartupError

# The most that any of these models was published with, and the most that a request may ask for.
MAX_FRAME_PIXELS = 2**24


@dataclass(frozen=True)
class PixelRange:
    least: int
    most: int


@dataclass(frozen=True, kw_only=True)
class QwenVlSpec(ModelSpec):
    generation: Literal["qwen2_vl", "qwen2_5_vl", "qwen3_vl"]
    tower: TowerSpec
    merge: int  # spatial_merge_size: a token stands for merge x merge patches.
    frames_per_patch: int  # temporal_patch_size.
    resample: int
    image_pixels: PixelRange
    video_pixels: PixelRange  # Of a frame; in Qwen3-VL, of the whole clip.
    tower_theta: float
    # Qwen2.5-VL
    window_tokens: int  # The side of an attention window.
    windowed_blocks: frozenset[int]
    positions_per_second: float
    # Qwen3-VL
    position_table_side: int
    deepstack_blocks: tuple[int, ...]

    @property
    def token_size(self) -> int:
        return self.tower.patch_size * self.merge


def read_spec(checkpoint: Checkpoint) -> QwenVlSpec:
    config = read_config(checkpoint)
    generation = config["model_type"]
    text, vision = config["text_config"], config["vision_config"]
    require_setting(config, "model_type", "qwen2_vl", "qwen2_5_vl", "qwen3_vl")
    defaults = {"image_mean": CLIP_MEAN, "image_std": CLIP_STD, "resample": 3}
    images = read_processor(checkpoint, "image", **defaults)
    videos = read_processor(checkpoint, "video", **defaults)
    for name in defaults:
        require_setting(videos, name, images[name])

    decoder = llama_spec(text, tied_embeddings=config["tie_word_embeddings"])
    assert decoder.rotary
    axes = _mrope_axes(
        text["rope_parameters"], decoder.head_size, interleaved=generation == "qwen3_vl"
    )
    decoder = replace(decoder, rotary=replace(decoder.rotary, axis_of_frequency=axes))

    tower = _tower_spec(generation, vision, images)
    merge = vision["spatial_merge_size"]
    token_size = tower.patch_size * merge
    deepstack = tuple(vision.get("deepstack_visual_indexes", ()))
    image_pixels = _pixel_range(images, PixelRange(4 * 28**2, 1280 * 28**2))
    blocks = frozenset(range(tower.layers))
    return QwenVlSpec(
        decoder,
        MediaSpec(
            embedding_width=decoder.hidden_size * (1 + len(deepstack)),
            largest_unit_rows=min(image_pixels.most, MAX_FRAME_PIXELS) // token_size**2,
        ),
        generation=generation,
        tower=tower,
        merge=merge,
        frames_per_patch=vision["temporal_patch_size"],
        resample=images["resample"],
        image_pixels=image_pixels,
        video_pixels=_pixel_range(videos, PixelRange(128 * token_size**2, 768 * token_size**2)),
        tower_theta=vision.get("rope_parameters", {}).get("rope_theta", 10000.0),
        window_tokens=vision.get("window_size", 0) // token_size,
        windowed_blocks=blocks - set(vision.get("fullatt_block_indexes", blocks)),
        positions_per_second=vision.get("tokens_per_second", 0),
        position_table_side=int(vision.get("num_position_embeddings", 0) ** 0.5),
        deepstack_blocks=deepstack,
    )


def _tower_spec(generation: str, vision: dict[str, Any], processor: dict[str, Any]) -> TowerSpec:
    renamed = {"num_hidden_layers": vision["depth"], "num_attention_heads": vision["num_heads"]}
    if generation == "qwen2_vl":  # Its hidden_size is the decoder's.
        size = vision["embed_dim"]
        renamed |= {"hidden_size": size, "intermediate_size": int(size * vision["mlp_ratio"])}
    elif generation == "qwen2_5_vl":
        require_setting(vision, "hidden_act", "silu")
        renamed["activation"] = "GATED_SILU"
    return tower_spec(vision, processor, layer_norm_eps=1e-6, **renamed)


def _pixel_range(processor: dict[str, Any], default: PixelRange) -> PixelRange:
    size = processor.get("size", {})
    return PixelRange(
        processor.get("min_pixels") or size.get("shortest_edge") or default.least,
        processor.get("max_pixels") or size.get("longest_edge") or default.most,
    )


def _mrope_axes(rope: dict[str, Any], head_size: int, *, interleaved: bool) -> NDArray[np.intp]:
    """Which of time, height and width turns each frequency."""
    sections = rope.get("mrope_section") or ([24, 20, 20] if interleaved else [16, 24, 24])
    if len(sections) != 3 or sum(sections) != head_size // 2:
        raise StartupError(
            f"the model's mrope_section {sections} does not fit heads of {head_size}"
        )
    if not interleaved:
        return np.repeat(np.arange(3), sections)
    axes = np.zeros(head_size // 2, dtype=np.intp)
    for axis in (1, 2):
        axes[axis : 3 * sections[axis] : 3] = axis
    return axes
