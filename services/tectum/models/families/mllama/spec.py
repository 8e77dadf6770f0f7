from dataclasses import dataclass, replace

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.spec import (
    MediaSpec,
    ModelSpec,
    TowerSpec,
    llama_spec,
    read_config,
    read_processor,
    require_setting,
    tower_spec,
)


@dataclass(frozen=True, kw_only=True)
class MllamaSpec(ModelSpec):
    tower: TowerSpec
    global_layers: int
    intermediate_layers: tuple[int, ...]  # The projector reads their outputs too.
    tile_size: int
    tile_slots: int  # max_num_tiles. Every image is padded to this many.
    resample: int

    @property
    def tile_rows(self) -> int:
        """A class token, then the patches."""
        return 1 + (self.tile_size // self.tower.patch_size) ** 2

    @property
    def grids(self) -> list[tuple[int, int]]:
        """Each arrangement of tiles, down and across, in the order of the embedding tables."""
        slots = self.tile_slots
        return [
            (down, across) for down in range(1, slots + 1) for across in range(1, slots // down + 1)
        ]


def read_spec(checkpoint: Checkpoint) -> MllamaSpec:
    config = read_config(checkpoint)
    text, vision = config["text_config"], config["vision_config"]
    tile_size = vision["image_size"]
    slots = vision["max_num_tiles"]
    processor = read_processor(
        checkpoint,
        "image",
        image_mean=[0.5] * 3,
        image_std=[0.5] * 3,
        max_image_tiles=4,
        resample=2,
    )
    require_setting(processor, "size", {"height": tile_size, "width": tile_size})
    require_setting(processor, "max_image_tiles", slots)
    decoder = replace(
        llama_spec(text, tied_embeddings=False),
        cross_layers=tuple(sorted(text["cross_attention_layers"])),
        input_only_tokens=8,
    )
    tower = tower_spec(
        vision,
        processor,
        num_attention_heads=vision["attention_heads"],
        layer_norm_eps=vision["norm_eps"],
    )
    spec = MllamaSpec(
        decoder,
        tower=tower,
        global_layers=vision["num_global_layers"],
        intermediate_layers=tuple(vision["intermediate_layers_indices"]),
        tile_size=tile_size,
        tile_slots=slots,
        resample=processor["resample"],
    )
    return replace(spec, media=MediaSpec(decoder.hidden_size, slots * spec.tile_rows))
