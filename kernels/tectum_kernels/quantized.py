"""Quantized weights, before a back end packs them."""

from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional

from tectum_kernels.arithmetic import padding_to

_QUIET_NAN = 0x7FC00000


@dataclass(frozen=True, slots=True)
class Int4Weight:
    """W4A16, as in AWQ: (level - zero) * scale, with a zero point and a scale for each group of
    input features. The levels are AWQ's qweight, unpacked."""

    bits: ClassVar[int] = 4
    levels: Tensor  # uint8 [out, in], under 16
    zeros: Tensor  # uint8 [out, groups], under 16
    scales: Tensor  # float32 [out, groups]

    def __len__(self) -> int:
        return len(self.levels)

    @property
    def group_size(self) -> int:
        return self.levels.shape[1] // self.scales.shape[1]

    def dequantized(self) -> Tensor:
        groups = self.levels.reshape(*self.scales.shape, -1).float()
        return ((groups - self.zeros[..., None]) * self.scales[..., None]).flatten(1)

    def words(self) -> Tensor:
        """For each output, its groups end to end: a word of scale and zero, then its levels."""
        nibbles = self.levels[:, ::2] | (self.levels[:, 1::2] << 4)
        return _with_headers(self.headers(), nibbles)

    def headers(self) -> Tensor:
        """int32 [out, groups]: each scale, with the zero point in its lowest four bits.

        They are free in a scale that came from a 16-bit dtype. Rounding them away changes any other
        by under one part in a million.
        """
        bits = self.scales.float().contiguous().view(torch.int32)
        return torch.where(self.scales.isnan(), _QUIET_NAN, (bits + 8) & ~15) | self.zeros


@dataclass(frozen=True, slots=True)
class Int8Weight:
    """W8A8: level * scale. A layer with such weights quantizes its input in the same way."""

    bits: ClassVar[int] = 8
    # The usual one. A multiple of it is quicker to multiply, and less exact.
    group_size: ClassVar[int] = 64
    levels: Tensor  # int8 [out, groups, group size], from -127 to 127
    scales: Tensor  # float32 [out, groups]

    @classmethod
    def of(cls, values: Tensor, group_size: int = group_size) -> Self:
        """Quantize symmetrically, by each group's absmax. The last group is padded with zeros."""
        padded = functional.pad(values.float(), (0, padding_to(values.shape[1], group_size)))
        groups = padded.unflatten(1, (-1, group_size))
        scales = groups.abs().amax(2) / 127
        levels = (groups / scales.clamp(min=1e-30)[..., None]).round_()
        return cls(levels.to(torch.int8), scales)

    @property
    def features_per_scale(self) -> int:
        """This weight's own group size."""
        return self.levels.shape[2]

    def __len__(self) -> int:
        return len(self.levels)

    def dequantized(self) -> Tensor:
        return (self.levels * self.scales[..., None]).flatten(1)

    def words(self, offset: int) -> Tensor:
        """For each output, its groups end to end: a word of scale, then levels plus `offset`."""
        return _with_headers(self.scales.view(torch.int32), self.levels.view(torch.uint8) + offset)


@dataclass(frozen=True, slots=True)
class Fp8Weight:
    """value * scale, with a scale for each output and group of input features.

    Blocks, and one scale for a whole output or a whole layer, are all given in this form.
    """

    bits: ClassVar[int] = 8
    values: Tensor  # float8_e4m3fn [out, in]
    scales: Tensor  # float32 [out, groups]
    group_size: int  # All of the inputs, or a multiple of 16. The last group may be shorter.
    # Whether the checkpoint is made for W8A8. A GPU with FP8 matrix units may then round a large
    # batch's activations to FP8. Every other product is W8A16.
    fp8_activations: bool = False

    def __len__(self) -> int:
        return len(self.values)

    def dequantized(self) -> Tensor:
        scales = self.scales.repeat_interleave(self.group_size, dim=1)
        return self.values.float() * scales[:, : self.values.shape[1]]


Weight = Tensor | Int4Weight | Int8Weight | Fp8Weight


def _with_headers(headers: Tensor, level_bytes: Tensor) -> Tensor:
    words = level_bytes.contiguous().view(torch.int32).view(*headers.shape, -1)
    return torch.cat([headers[..., None], words], dim=2).flatten(1)
