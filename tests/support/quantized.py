"""Quantized checkpoints, each beside one that holds the same weights as plain floats.

Each writer returns both folders. Where it uses a format's own library, that library also gives
the plain weights. GPTQModel is too large to be installed with the rest: see gptqmodel_writer.py.
"""

import json
import re
import shutil
from types import SimpleNamespace

import torch
import transformers
from torch import nn

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.loading.tensor_files import TensorFiles
from tests.support.tiny_checkpoints import write_json, write_shards

TEXT_LAYERS = r"(language_model\.)?model\.((language|text)_model\.)?layers\..*_proj(_qkv|_z)?"


def stored(folder):
    return dict(TensorFiles(Checkpoint(folder).weight_files()))


def write_copy(source, folder, tensors, **config):
    """The source's checkpoint with other tensors, and with more in its config."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*", "onnx"))
    write_shards(folder, tensors)
    write_json(folder / "config.json", json.loads((source / "config.json").read_text()) | config)
    return folder


def linear_layers(tensors, pattern):
    """The weights of the layers whose names match, by those names."""
    layers = {name.removesuffix(".weight"): w for name, w in tensors.items() if w.ndim == 2}
    return {name: weight for name, weight in layers.items() if re.fullmatch(pattern, name)}


def compressed_tensors(source, folder, schemes, scale_dtype=torch.float32):
    """By the compressed-tensors package. `schemes` maps patterns of layers to their settings."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    tensors, groups = stored(source), {}
    # The layers keep the names that they have in the checkpoint, experts' modules included.
    model = nn.Module()
    for pattern, settings in schemes.items():
        groups[f"group_{len(groups)}"] = {"targets": [f"re:{pattern}$"], **settings}
        for name in linear_layers(tensors, pattern):
            _add_linear(model, name, tensors.pop(f"{name}.weight").to(scale_dtype))
    apply_quantization_config(model, QuantizationConfig(config_groups=groups), show_progress=False)
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    for layer in layers:
        _calibrate(layer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    write_copy(source, folder / "quantized", tensors | model.state_dict())
    compressor.update_config(str(folder / "quantized"))

    for layer in layers:  # The package rounds each weight to the dtype of its scale.
        layer.weight_scale.data = layer.weight_scale.float()
    compressor.decompress_model(model)
    plain = {name: each for name, each in model.state_dict().items() if name.endswith(".weight")}
    return folder / "quantized", write_copy(source, folder / "plain", tensors | plain)


def _add_linear(model, name, weight):
    *path, last = name.split(".")
    for part in path:
        if not hasattr(model, part):
            model.add_module(part, nn.Module())
        model = getattr(model, part)
    layer = nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    layer.weight = nn.Parameter(weight.clone(), requires_grad=False)
    model.add_module(last, layer)


def _calibrate(layer):
    """Scales from each block's extremes, which is LLM Compressor's part of the work."""
    from compressed_tensors.quantization.utils import calculate_qparams

    settings, weight = layer.quantization_scheme.weights, layer.weight[None]
    block = {
        "tensor": weight.shape[1:],
        "channel": (1, weight.shape[2]),
        "group": (1, settings.group_size),
        "block": settings.block_structure,
    }[settings.strategy]
    lowest, highest = (
        sign * nn.functional.max_pool2d(sign * weight, tuple(block), ceil_mode=True)[0]
        for sign in (-1, 1)
    )
    scale, zero_point = calculate_qparams(lowest, highest, settings)
    layer.weight_scale.data.copy_(scale.view_as(layer.weight_scale))
    if not settings.symmetric:
        layer.weight_zero_point.data.copy_(zero_point)


def block_fp8(source, folder, block=(32, 32), pattern=TEXT_LAYERS):
    """By transformers, which also quantizes stacks of experts. It needs whole blocks."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=block)
    quantizer = SimpleNamespace(quantization_config=config)
    quantized, plain = stored(source), stored(source)
    for name, weight in plain.items():
        if re.fullmatch(pattern, name.removesuffix(".weight")):
            parts = Fp8Quantize(quantizer).convert({name: weight})
            values, scales = parts.values()
            quantized |= parts
            pair = {"weight": values, "weight_scale_inv": scales}
            restored = Fp8Dequantize(quantizer).convert(pair)["weight"]
            # transformers 5.17, which `make test-gpu` may meet, gives a list of one.
            plain[name] = restored[0] if isinstance(restored, list) else restored
    return (
        write_copy(source, folder / "quantized", quantized, quantization_config=config.to_dict()),
        write_copy(source, folder / "plain", plain),
    )


def gptq(source, folder, group_size=32, desc_act=False, pattern=TEXT_LAYERS, **config):
    """By our own packer, as AutoGPTQ stores it. With `desc_act`, every layer has its own order."""
    torch.manual_seed(0)
    quantized, plain = stored(source), stored(source)
    for name, weight in linear_layers(plain, pattern).items():
        outputs, inputs = weight.shape
        size = inputs if group_size == -1 else group_size
        g_idx = (torch.randperm(inputs) if desc_act else torch.arange(inputs)) // size
        groups = int(g_idx.max()) + 1
        zeros = torch.randint(6, 11, (groups, outputs))
        scales = ((1 + torch.rand(groups, outputs)) * weight.float().std() / 4).half()
        levels = ((weight.T.float() / scales[g_idx]).round().long() + zeros[g_idx]).clamp(0, 15)
        plain[f"{name}.weight"] = ((levels - zeros[g_idx]) * scales[g_idx].float()).T
        del quantized[f"{name}.weight"]
        quantized[f"{name}.qweight"] = _words(levels.T).T
        quantized[f"{name}.qzeros"] = _words(zeros - 1)
        quantized[f"{name}.scales"] = scales
        quantized[f"{name}.g_idx"] = g_idx.int()
    config |= {"quant_method": "gptq", "bits": 4, "group_size": group_size, "desc_act": desc_act}
    return (
        write_copy(source, folder / "quantized", quantized, quantization_config=config),
        write_copy(source, folder / "plain", plain),
    )


def _words(values):
    return (values.unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(2).int()


def int4(group_size=32, symmetric=True):
    """A scheme for `compressed_tensors`. Without a group size, it has a scale for each output."""
    strategy = "group" if group_size else "channel"
    weights = {"num_bits": 4, "strategy": strategy, "group_size": group_size}
    return {"weights": weights | {"symmetric": symmetric}}


def fp8(strategy="channel", **weights):
    """A scheme for `compressed_tensors`, with dynamic activations as the published ones have."""
    kind = {"num_bits": 8, "type": "float"}
    return {
        "weights": kind | {"strategy": strategy} | weights,
        "input_activations": kind | {"strategy": "token", "dynamic": True},
    }
