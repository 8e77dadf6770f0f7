from dataclasses import dataclass
from typing import Any

from tectum.models.checkpoint import Checkpoint
from tectum.models.spec import MediaSpec, ModelSpec, llama_spec, read_config, require_setting


@dataclass(frozen=True)
class VisionSpec:
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    norm_epsilon: float
    tile_size: int
    patch_size: int
    merge: int  # A token stands for merge x merge patches.
    pixel_scale: float
    pixel_mean: list[float]
    pixel_std: list[float]

    @property
    def patches_per_side(self) -> int:
        return self.tile_size // self.patch_size

    @property
    def tokens_per_side(self) -> int:
        return self.patches_per_side // self.merge


@dataclass(frozen=True, kw_only=True)
class SmolVlmSpec(ModelSpec):
    vision: VisionSpec
    takes_video: bool


def read_image_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """The image processor's settings, from the published layout or from a recent save."""
    saved = checkpoint.read_json("processor_config.json").get("image_processor")
    defaults = {
        "do_image_splitting": True,
        "do_normalize": True,
        "do_rescale": True,
        "do_resize": True,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "max_image_size": {"longest_edge": 364},
        "resample": 1,
        "rescale_factor": 1 / 255,
        "size": {"longest_edge": 1456},
    }
    return defaults | (saved or checkpoint.read_json("preprocessor_config.json"))


def read_spec(checkpoint: Checkpoint) -> SmolVlmSpec:
    config, images = read_config(checkpoint), read_image_settings(checkpoint)
    tower = config["vision_config"]
    require_setting(tower, "hidden_act", "gelu_pytorch_tanh")
    require_setting(images, "max_image_size", {"longest_edge": tower["image_size"]})
    for step in ("do_normalize", "do_rescale", "do_resize"):
        require_setting(images, step, True)
    vision = VisionSpec(
        hidden_size=tower["hidden_size"],
        intermediate_size=tower["intermediate_size"],
        layers=tower["num_hidden_layers"],
        heads=tower["num_attention_heads"],
        norm_epsilon=tower["layer_norm_eps"],
        tile_size=tower["image_size"],
        patch_size=tower["patch_size"],
        merge=config["scale_factor"],
        pixel_scale=images["rescale_factor"],
        pixel_mean=images["image_mean"],
        pixel_std=images["image_std"],
    )
    decoder = llama_spec(config["text_config"], tied_embeddings=config["tie_word_embeddings"])
    media = MediaSpec(decoder.hidden_size, vision.tokens_per_side**2)
    return SmolVlmSpec(decoder, media, vision=vision, takes_video=config["model_type"] == "smolvlm")
