"""LoRA adapters made by PEFT, and AWQ checkpoints in the layout that AutoAWQ publishes."""

import json
import re
import shutil

import torch
from safetensors.torch import save_file

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.loading.tensor_files import TensorFiles
from tests.support.tiny_families import write_json, write_shards

EVERY_TEXT_LAYER = (
    r".*(?<!transformer\.)layers\.\d+\."
    r"((self_attn|cross_attn|mlp|mlp\.shared_expert)\.\w+_proj|linear_attn\.(in_proj_\w+|out_proj))"
)
_ROUTERS_AND_EXPERTS = r".*\.(mlp\.gate|shared_expert_gate|router\.proj|experts\.\d+\.\w+)"
# As in published checkpoints, the routers and DeltaNet's narrow in_proj_a and _b stay floats.
_QUANTIZED = r"(model\.(language_model\.)?layers\..*(_proj|in_proj_qkv|in_proj_z))\.weight"
_OUTPUT_OF_NIBBLE = [0, 2, 4, 6, 1, 3, 5, 7]


def adapter(model, folder, seed=0, **config):
    """Saves a random adapter, and returns PEFT's model with it. `model` is changed."""
    import peft  # The GPU tests use the rest of this file without it.

    torch.manual_seed(seed)
    config = {
        "r": 4,
        "lora_alpha": 4,
        "target_modules": EVERY_TEXT_LAYER,
        "init_lora_weights": False,
    } | config
    adapted = peft.get_peft_model(model, peft.LoraConfig(**config))
    adapted.save_pretrained(folder)
    return adapted


def plain_adapter(source, folder):
    """A random adapter for every text layer of a checkpoint, written without PEFT.

    Experts are adapted as modules, as PEFT did before transformers stacked them.
    """
    torch.manual_seed(1)
    files = TensorFiles(Checkpoint(source).weight_files())
    shapes = {name.removesuffix(".weight"): weight.shape for name, weight in files.items()}
    for name in [name for name in shapes if name.endswith(".experts.down_proj")]:
        experts = name.removesuffix(".down_proj")
        mlp = experts.removesuffix(".experts")
        count, hidden = shapes.get(f"{mlp}.gate") or shapes[f"{mlp}.router.proj"]
        size = shapes.pop(name).numel() // (count * hidden)
        for n in range(count):
            shapes |= {f"{experts}.{n}.{half}_proj": (size, hidden) for half in ("gate", "up")}
            shapes[f"{experts}.{n}.down_proj"] = (hidden, size)
    tensors = {}
    for layer, shape in shapes.items():
        is_adapted = re.fullmatch(f"{EVERY_TEXT_LAYER}|{_ROUTERS_AND_EXPERTS}", layer)
        if is_adapted and not re.search("vision|audio", layer):
            tensors[f"base_model.model.{layer}.lora_A.weight"] = torch.randn(4, shape[1]) / 8
            tensors[f"base_model.model.{layer}.lora_B.weight"] = torch.randn(shape[0], 4) / 8
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    write_json(folder / "adapter_config.json", {"peft_type": "LORA", "lora_alpha": 4})
    return str(folder)


def awq(source, folder, group_size=32):
    """Two checkpoints under `folder`: the quantized one, and its weights as plain floats."""
    packed, plain = {}, {}
    for name, weight in TensorFiles(Checkpoint(source).weight_files()).items():
        if match := re.fullmatch(_QUANTIZED, name):
            groups = weight.float().unflatten(1, (-1, group_size))
            scales = ((groups.amax(2, True) - groups.amin(2, True)) / 15).half()
            zeros = (-groups.amin(2, True) / scales).round().clamp(0, 15)
            levels = ((groups / scales).round() + zeros).clamp(0, 15)
            plain[name] = ((levels - zeros) * scales).flatten(1)
            packed[f"{match[1]}.qweight"] = _words(levels.flatten(1).T)
            packed[f"{match[1]}.qzeros"] = _words(zeros[..., 0].T)
            packed[f"{match[1]}.scales"] = scales[..., 0].T
        else:
            plain[name] = packed[name] = weight.half()
    for name, tensors in {"awq": packed, "plain": plain}.items():
        write_shards(shutil.copytree(source, folder / name), tensors)
    method = {
        "quant_method": "awq",
        "bits": 4,
        "group_size": group_size,
        "version": "gemm",
        "zero_point": True,
    }
    config = json.loads((source / "config.json").read_text())
    write_json(
        folder / "awq/config.json",
        config | {"quantization_config": method | {"modules_to_not_convert": ["visual"]}},
    )
    return folder / "awq", folder / "plain"


def _words(values):
    nibbles = values.long().unflatten(1, (-1, 8))[..., _OUTPUT_OF_NIBBLE]
    return (nibbles << torch.arange(0, 32, 4)).sum(2).int()
