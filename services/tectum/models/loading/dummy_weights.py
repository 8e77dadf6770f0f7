"""Random weights for --load-format dummy, made on the device in the shapes that a model asks."""

import math
import zlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from tectum.protocol.digest import digest

DUMMY_DIGEST = digest(b"dummy weights")

_BIAS_DEVIATION = 0.02


class DummyWeights(Mapping[str, Tensor]):
    """It lists no tensors, so each family asks for them by the first spelling that it knows."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype

    def make(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Each product keeps the variance of its input, so activations stay finite at any depth.

        The values depend only on the name, so ranks and pods agree.
        """
        tensor = torch.empty(shape, dtype=self._dtype, device=self._device)
        if len(shape) < 2 and not name.endswith("bias"):  # Such as a norm's weight.
            return tensor.fill_(1)
        deviation = math.prod(shape[1:]) ** -0.5 if len(shape) > 1 else _BIAS_DEVIATION
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        return tensor.normal_(std=deviation, generator=generator)

    def __contains__(self, name: object) -> bool:
        # A model whose checkpoint lacks this one is taken for an embedding model.
        return name == "lm_head.weight"

    def __getitem__(self, name: str) -> Tensor:
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return iter(())

    def __len__(self) -> int:
        return 0
