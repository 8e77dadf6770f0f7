"""The SigLIP tower and the connector that folds its patches into tokens."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tectum.models.layers.loader import Loader
from tectum.models.layers.norm import Norm
from tectum.models.smolvlm.spec import SmolVlmSpec, VisionSpec
from tectum.protocol.plan import Pixels
from tectum_kernels import Activation


class SiglipLayer:
    def __init__(self, loader: Loader, name: str, spec: VisionSpec) -> None:
        size, inner, epsilon = spec.hidden_size, spec.intermediate_size, spec.norm_epsilon
        self._backend = loader.backend
        self._head_size = size // spec.heads
        self._attention_norm = Norm(loader, f"{name}.layer_norm1", size, epsilon, centred=True)
        projections = {f"{name}.self_attn.{part}_proj": size for part in "qkv"}
        self._qkv = loader.linear(projections, size, bias=True)
        self._out = loader.linear({f"{name}.self_attn.out_proj": size}, size, bias=True)
        self._mlp_norm = Norm(loader, f"{name}.layer_norm2", size, epsilon, centred=True)
        self._up = loader.linear(
            {f"{name}.mlp.fc1": inner}, size, bias=True, activation=Activation.GELU_TANH
        )
        self._down = loader.linear({f"{name}.mlp.fc2": size}, inner, bias=True)

    def add_to(self, residual: Tensor, lengths: Sequence[int]) -> None:
        backend = self._backend
        queries, keys, values = backend.linear(self._attention_norm(residual), self._qkv).chunk(
            3, 1
        )
        attended = backend.varlen_attention(queries, keys, values, lengths, self._head_size)
        backend.add_linear(residual, attended, self._out)
        backend.add_linear(residual, backend.linear(self._mlp_norm(residual), self._up), self._down)


class SmolVlmTower:
    def __init__(self, loader: Loader, spec: SmolVlmSpec) -> None:
        self._backend = backend = loader.backend
        self._spec = vision = spec.vision
        name, size, patch = "model.vision_model", vision.hidden_size, vision.patch_size
        # A convolution whose stride is its size is a linear layer on patches.
        kernel = loader.tensor(f"{name}.embeddings.patch_embedding.weight", size, 3, patch, patch)
        bias = loader.tensor(f"{name}.embeddings.patch_embedding.bias", size)
        self._patch_embedding = backend.pack(kernel.permute(0, 2, 3, 1).flatten(1), bias)
        self._positions = loader.tensor(
            f"{name}.embeddings.position_embedding.weight", vision.patches_per_side**2, size
        )
        layers = loader.layers(f"{name}.encoder.layers", vision.layers)
        self._layers = [SiglipLayer(loader, layer, vision) for layer in layers]
        self._norm = Norm(loader, f"{name}.post_layernorm", size, vision.norm_epsilon, centred=True)
        connector = {"model.connector.modality_projection.proj": spec.decoder.hidden_size}
        self._connector = loader.linear(connector, size * vision.merge**2, bias=False)

    def rows_for(self, frames: int, height: int, width: int) -> int | None:
        tile = self._spec.tile_size
        return self._spec.tokens_per_side**2 if (frames, height, width) == (1, tile, tile) else None

    def encode(self, units: Sequence[Pixels]) -> Sequence[Tensor]:
        spec, backend = self._spec, self._backend
        pixels = torch.from_numpy(np.concatenate(units)) * spec.pixel_scale
        pixels = (pixels - torch.tensor(spec.pixel_mean)) / torch.tensor(spec.pixel_std)
        patches = _fold(pixels.to(backend.dtype), spec.patch_size)

        residual = self._positions.repeat(len(units), 1)
        backend.add_linear(residual, patches, self._patch_embedding)
        for layer in self._layers:
            layer.add_to(residual, [len(self._positions)] * len(units))

        side = spec.patches_per_side
        grid = self._norm(residual).view(len(units), side, side, -1)
        return backend.linear(_fold(grid, spec.merge), self._connector).chunk(len(units))


def _fold(grids: Tensor, size: int) -> Tensor:
    """[units, side, side, features] as a row for each size x size square, in reading order."""
    units, side, _, features = grids.shape
    squares = grids.reshape(units, side // size, size, side // size, size, features)
    return squares.transpose(2, 3).reshape(-1, size * size * features)


load_tower = SmolVlmTower
