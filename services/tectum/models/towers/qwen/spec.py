"""The tower's shape, read from a config, and the ways in which its families differ."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.spec import (
    CLIP_MEAN,
    CLIP_STD,
    DecoderSpec,
    MediaSpec,
    ModelSpec,
    TowerSpec,
    read_processor,
    require_setting,
    tower_spec,
)
from tectum.runtime.errors import StartupError

# The most that any of these models was published with, and the most that a request may ask for.
MAX_FRAME_PIXELS = 2**24


@dataclass(frozen=True)
class TowerTraits:
    """What a family declares, because no config states it. The defaults are the newest design's."""

    mlp: tuple[str, ...] = ("linear_fc1", "linear_fc2")  # The layers of a block's MLP.
    merger_norm: str = "norm"
    merger_mlp: tuple[str, ...] = ("linear_fc1", "linear_fc2")
    layer_norms: bool = True  # Otherwise they are RMSNorms.
    qk_norms: bool = False
    patch_bias: bool = True
    timestamps: bool = True  # A frame's time is given as text, and not by its position.
    clip_budget: bool = True  # All frames of a clip share the video's range of pixels.
    interleaved_mrope: bool = True


@dataclass(frozen=True)
class PixelRange:
    least: int
    most: int


@dataclass(frozen=True, kw_only=True)
class QwenVlSpec(ModelSpec):
    traits: TowerTraits
    tower: TowerSpec
    merge: int  # spatial_merge_size: a token stands for merge x merge patches.
    frames_per_patch: int  # temporal_patch_size.
    resample: int
    image_pixels: PixelRange
    video_pixels: PixelRange  # Of a frame, or with `clip_budget` of the whole clip.
    tower_theta: float
    # Each of the rest is zero or empty in a model that lacks the feature.
    window_tokens: int  # The side of an attention window.
    windowed_blocks: frozenset[int]
    positions_per_second: float
    position_table_side: int
    deepstack_blocks: tuple[int, ...]

    @property
    def token_size(self) -> int:
        return self.tower.patch_size * self.merge


def with_tower(
    decoder: DecoderSpec,
    checkpoint: Checkpoint,
    config: dict[str, Any],
    traits: TowerTraits,
    *,
    default_mrope_section: list[int],
    **overrides: Any,
) -> QwenVlSpec:
    """The whole model that has this decoder. `overrides` replace settings of the vision config."""
    vision = config["vision_config"] | overrides
    defaults = {"image_mean": CLIP_MEAN, "image_std": CLIP_STD, "resample": 3}
    images = read_processor(checkpoint, "image", **defaults)
    videos = read_processor(checkpoint, "video", **defaults)
    for name in defaults:
        require_setting(videos, name, images[name])

    sections = config["text_config"]["rope_parameters"].get("mrope_section")
    tower = tower_spec(
        vision,
        images,
        layer_norm_eps=vision.get("rms_norm_eps", 1e-6),
        num_hidden_layers=vision["depth"],
        num_attention_heads=vision["num_heads"],
    )
    merge = vision["spatial_merge_size"]
    token_size = tower.patch_size * merge
    deepstack = tuple(vision.get("deepstack_visual_indexes", ()))
    image_pixels = _pixel_range(images, PixelRange(4 * 28**2, 1280 * 28**2))
    blocks = frozenset(range(tower.layers))
    return QwenVlSpec(
        _with_mrope(decoder, sections or default_mrope_section, traits),
        MediaSpec(
            embedding_width=decoder.hidden_size * (1 + len(deepstack)),
            largest_unit_rows=min(image_pixels.most, MAX_FRAME_PIXELS) // token_size**2,
        ),
        traits=traits,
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


def _pixel_range(processor: dict[str, Any], default: PixelRange) -> PixelRange:
    size = processor.get("size", {})
    return PixelRange(
        processor.get("min_pixels") or size.get("shortest_edge") or default.least,
        processor.get("max_pixels") or size.get("longest_edge") or default.most,
    )


def _with_mrope(decoder: DecoderSpec, sections: list[int], traits: TowerTraits) -> DecoderSpec:
    """Says which of time, height and width turns each frequency."""
    assert decoder.rotary
    frequencies = len(decoder.rotary.frequencies)
    if len(sections) != 3 or sum(sections) != frequencies:
        raise StartupError(
            f"the model's mrope_section {sections} does not fit its {frequencies} frequencies"
        )
    if traits.interleaved_mrope:
        axes = np.zeros(frequencies, dtype=np.intp)
        for axis in (1, 2):
            axes[axis : 3 * sections[axis] : 3] = axis
    else:
        axes = np.repeat(np.arange(3), sections)
    return replace(decoder, rotary=replace(decoder.rotary, axis_of_frequency=axes))
