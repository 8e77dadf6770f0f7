"""Writes a checkpoint of random weights for a config, in a layout that models are published in."""

import json
import re

import torch
import transformers
from safetensors.torch import save_file

OLD_LLAVA_NAMES = {
    r"model\.language_model": "language_model.model",
    "lm_head": "language_model.lm_head",
    r"model\.vision_tower(\.vision_model)?": "vision_tower.vision_model",
    r"model\.": "",
}


def build(
    folder,
    architecture,
    model_type,
    config,
    old_names,
    pickled=False,
    experts="stacked",
    mtp=False,
    values=None,
):
    """`values` stands in for `lively`, where a family's tensors need other magnitudes."""
    write_json(
        folder / "config.json", config | {"architectures": [architecture], "model_type": model_type}
    )
    torch.manual_seed(0)
    model = getattr(transformers, architecture)(transformers.AutoConfig.from_pretrained(folder))
    tensors = {}
    saved = model.state_dict()
    buffers = [(name, buffer) for name, buffer in model.named_buffers() if name in saved]
    for name, parameter in [*model.named_parameters(), *buffers]:  # A tied one is listed once.
        old = next(
            (re.sub(f"^{p}", new, name) for p, new in old_names.items() if re.match(p, name)), name
        )
        tensors |= in_layout(experts, old, (values or lively)(name, parameter).bfloat16())
    if mtp:  # A draft layer, which nothing reads.
        tensors["mtp.layers.0.input_layernorm.weight"] = torch.ones(3)
    if pickled:
        torch.save(tensors, folder / "pytorch_model.bin")
    else:
        write_shards(folder, tensors)
    return folder


def lively(name, parameter):
    """A fresh model has zero biases and gates, and norms of one, which would hide mistakes."""
    noise = torch.randn_like(parameter)
    if name.endswith("A_log"):  # Some heads remember a few tokens, and some a whole prompt.
        return torch.linspace(-4, -1, len(noise)) + 0.3 * noise
    if name.endswith("dt_bias"):
        return noise
    if parameter.numel() == 1:
        return 0.8 + 0.1 * noise
    if parameter.ndim == 1:  # A norm that multiplies by 1 + w starts at zero, like a bias.
        return 0.2 * noise + ("bias" not in name and bool(parameter.any()))
    if ".experts." in name:
        return noise * 1.2 * parameter.shape[2] ** -0.5
    is_table = "embed" in name and parameter.ndim == 2
    return noise * (0.3 if is_table else 1.2 * parameter[0].numel() ** -0.5)


def in_layout(layout, name, tensor):
    """What a checkpoint stores for a parameter. Experts are stacked, transposed or in modules."""
    experts, _, stack = name.rpartition(".")
    if not experts.endswith(".experts") or layout == "stacked":
        return {name: tensor}
    if layout == "transposed":
        return {name: tensor.mT}
    assert layout == "modules"
    modules = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
    return {
        f"{experts}.{number}.{module}.weight": weight.clone()
        for number, expert in enumerate(tensor)
        for module, weight in zip(modules, expert.chunk(len(modules)), strict=True)
    }


def write_shards(folder, tensors):
    files = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        shard = {name: tensors[name].contiguous() for name in files if files[name] == file}
        save_file(shard, folder / file, {"format": "pt"})
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": files})


def write_json(file, value):
    file.write_text(json.dumps(value))
