from dataclasses import dataclass, replace

from tectum.models.backbones import backbone_spec
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.spec import (
    CLIP_MEAN,
    CLIP_STD,
    MediaSpec,
    ModelSpec,
    TowerSpec,
    read_activation,
    read_config,
    read_processor,
    require_setting,
    tower_spec,
)


@dataclass(frozen=True, kw_only=True)
class LlavaSpec(ModelSpec):
    tower: TowerSpec  # Only the layers up to the one whose output is used.
    tile_size: int
    grids: tuple[tuple[int, int], ...]  # The tiles down and across that an image may be cut into.
    pool: int  # A frame's token is the mean of pool x pool patches.
    projector_activation: str
    projector_bias: bool
    resample: int

    @property
    def side(self) -> int:
        return self.tile_size // self.tower.patch_size

    def image_rows(self, down: int, across: int, trim_down: int, trim_across: int) -> int:
        """The overview, then the stitched tiles without their padding, each line with a newline."""
        lines, columns = down * self.side - 2 * trim_down, across * self.side - 2 * trim_across
        return self.side**2 + lines * (columns + 1)


def read_spec(checkpoint: Checkpoint) -> LlavaSpec:
    config = read_config(checkpoint)
    vision = config["vision_config"]
    tile = vision["image_size"]
    require_setting(vision, "model_type", "clip_vision_model")
    require_setting(config, "vision_feature_select_strategy", "default")
    require_setting(config, "spatial_pool_mode", "average")
    layers = vision["num_hidden_layers"]
    require_setting(config, "vision_feature_layer", *range(-layers, layers + 1))
    defaults = {"image_mean": CLIP_MEAN, "image_std": CLIP_STD, "resample": 3}
    images = read_processor(checkpoint, "image", **defaults)
    for processor in (images, read_processor(checkpoint, "video", **defaults)):
        require_setting(processor, "size", {"shortest_edge": tile})
        for name in defaults:
            require_setting(processor, name, images[name])

    decoder = backbone_spec(config["text_config"], tied_embeddings=config["tie_word_embeddings"])
    spec = LlavaSpec(
        decoder,
        tower=tower_spec(
            vision, images, num_hidden_layers=config["vision_feature_layer"] % (layers + 1)
        ),
        tile_size=tile,
        grids=tuple((h // tile, w // tile) for h, w in config["image_grid_pinpoints"]),
        pool=config["spatial_pool_stride"],
        projector_activation=read_activation(config, "projector_hidden_act"),
        projector_bias=config["multimodal_projector_bias"],
        resample=images["resample"],
    )
    largest = max(spec.image_rows(*grid, 0, 0) for grid in spec.grids)
    return replace(spec, media=MediaSpec(decoder.hidden_size, largest))
