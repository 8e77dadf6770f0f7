"""A random SmolVLM2 that loads in a moment, with the real model's tokenizer."""

import json
import shutil

import torch
import transformers

from tectum.models.loading.checkpoint import Checkpoint
from tectum.runtime.settings import DEFAULT_MODEL

TILE = 32
TOKENS_PER_TILE = 4

_TEXT = {
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 8192,
    "initializer_range": 0.2,
}


def smolvlm(folder, seed=0):
    vision = {
        "hidden_size": 40,
        "intermediate_size": 56,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": TILE,
        "patch_size": 8,
    }
    config = transformers.SmolVLMConfig(
        text_config=_TEXT | {"model_type": "llama", "vocab_size": 49280},
        vision_config=vision,
        scale_factor=2,
        image_token_id=49190,
        pad_token_id=2,
        tie_word_embeddings=False,
    )
    _save(transformers.SmolVLMForConditionalGeneration, config, DEFAULT_MODEL, folder, seed)
    _edit(
        folder / "preprocessor_config.json",
        max_image_size={"longest_edge": TILE},
        size={"longest_edge": 4 * TILE},
    )
    _edit(folder / "processor_config.json", image_seq_len=TOKENS_PER_TILE)
    return folder


def _save(model_class, config, tokenizer_source, folder, seed):
    torch.manual_seed(seed)
    model = model_class(config)
    with torch.no_grad():  # Biases start at zero and norms at one, which would hide mistakes.
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size="10MB")
    for file in Checkpoint.find(tokenizer_source, with_weights=False).folder.glob("*.*"):
        if file.suffix != ".safetensors" and file.name != "config.json":
            shutil.copyfile(file, folder / file.name)


def _edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
