from dataclasses import dataclass
from typing import Any

from tectum.models.backbones import backbone_spec
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.spec import (
    MediaSpec,
    ModelSpec,
    TowerSpec,
    read_config,
    read_processor,
    require_setting,
    tower_spec,
)


@dataclass(frozen=True, kw_only=True)
class SmolVlmSpec(ModelSpec):
    tower: TowerSpec
    tile_size: int
    merge: int  # A token stands for merge x merge patches.
    processor: dict[str, Any]
    takes_video: bool

    @property
    def tokens_per_side(self) -> int:
        return self.tile_size // self.tower.patch_size // self.merge


def read_spec(checkpoint: Checkpoint) -> SmolVlmSpec:
    config = read_config(checkpoint)
    processor = read_processor(
        checkpoint,
        "image",
        do_image_splitting=True,
        image_mean=[0.5] * 3,
        image_std=[0.5] * 3,
        max_image_size={"longest_edge": 364},
        resample=1,
        size={"longest_edge": 1456},
    )
    tower = tower_spec(config["vision_config"], processor)
    tile_size = config["vision_config"]["image_size"]
    merge = config["scale_factor"]
    require_setting(processor, "max_image_size", {"longest_edge": tile_size})
    decoder = backbone_spec(config["text_config"], tied_embeddings=config["tie_word_embeddings"])
    return SmolVlmSpec(
        decoder,
        MediaSpec(decoder.hidden_size, (tile_size // tower.patch_size // merge) ** 2),
        tower=tower,
        tile_size=tile_size,
        merge=merge,
        processor=processor,
        takes_video=config["model_type"] == "smolvlm",
    )
