"""Which folder serves which architecture.

A family's folder has `spec.py` and `decoder.py`, and if it takes media, `plan.py` and `tower.py`.
Each is imported only by the service that needs it, which keeps torch out of the gateway.
"""

import importlib
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.loading.pooling_config import PoolingConfig
from tectum.models.loading.torchless import torch_hidden
from tectum.models.spec import ModelSpec
from tectum.runtime.errors import StartupError

if TYPE_CHECKING:
    from tectum.models.layers.decoder import Decoder
    from tectum.models.layers.vision import Tower
    from tectum.models.loading.loader import Loader
    from tectum.models.planner import Planner


@dataclass(frozen=True)
class Family:
    folder: str
    takes_media: bool


FAMILIES = {
    "Gemma3ForCausalLM": Family("gemma3", takes_media=False),
    "Gemma3ForConditionalGeneration": Family("gemma3", takes_media=True),
    "Gemma4ForCausalLM": Family("gemma4", takes_media=False),
    "Gemma4ForConditionalGeneration": Family("gemma4", takes_media=True),
    "GlmOcrForConditionalGeneration": Family("glm_ocr", takes_media=True),
    "Idefics3ForConditionalGeneration": Family("smolvlm", takes_media=True),
    "LlamaForCausalLM": Family("llama", takes_media=False),
    "LlavaNextVideoForConditionalGeneration": Family("llava_next_video", takes_media=True),
    "MllamaForConditionalGeneration": Family("mllama", takes_media=True),
    "OPTForCausalLM": Family("opt", takes_media=False),
    "Qwen2ForCausalLM": Family("llama", takes_media=False),
    "Qwen2VLForConditionalGeneration": Family("qwen_vl", takes_media=True),
    "Qwen2_5_VLForConditionalGeneration": Family("qwen_vl", takes_media=True),
    "Qwen3ForCausalLM": Family("llama", takes_media=False),
    "Qwen3MoeForCausalLM": Family("qwen3_moe", takes_media=False),
    "Qwen3VLForConditionalGeneration": Family("qwen3_vl", takes_media=True),
    "Qwen3VLMoeForConditionalGeneration": Family("qwen3_vl", takes_media=True),
    "Qwen3_5ForCausalLM": Family("qwen3_5", takes_media=False),
    "Qwen3_5ForConditionalGeneration": Family("qwen3_5", takes_media=True),
    "Qwen3_5MoeForCausalLM": Family("qwen3_5", takes_media=False),
    "Qwen3_5MoeForConditionalGeneration": Family("qwen3_5", takes_media=True),
    "SmolVLMForConditionalGeneration": Family("smolvlm", takes_media=True),
}


def family_of(checkpoint: Checkpoint) -> Family:
    architectures = checkpoint.read_json("config.json").get("architectures")
    architecture = architectures[0] if architectures else None
    if architecture is None or architecture not in FAMILIES:
        supported = ", ".join(FAMILIES)
        raise StartupError(
            f"the architecture {architecture} is not supported; these are: {supported}"
        )
    return FAMILIES[architecture]


class RegisteredModel:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.family = family_of(checkpoint)
        with torch_hidden():
            self.spec = cast(ModelSpec, self._module("spec").read_spec(checkpoint))
        self.pooling_config = PoolingConfig.of(checkpoint)
        if self.pooling_config.is_for_embeddings:
            decoder = replace(self.spec.decoder, may_lack_lm_head=True)
            self.spec = replace(self.spec, decoder=decoder)

    def load_planner(self) -> "Planner[Any]":
        return cast("Planner[Any]", self._module("plan").load_planner(self.spec))

    def load_tower(self, loader: "Loader") -> "Tower":
        return cast("Tower", self._module("tower").load_tower(loader, self.spec))

    def load_decoder(self, loader: "Loader") -> "Decoder":
        return cast("Decoder", self._module("decoder").load_decoder(loader, self.spec))

    def _module(self, name: str) -> Any:
        return importlib.import_module(f"tectum.models.families.{self.family.folder}.{name}")
