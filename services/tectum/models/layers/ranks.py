"""Tensor parallelism: which part of each layer this process holds, and joining the parts."""

from dataclasses import dataclass

import torch
from torch import Tensor, distributed
from torch.nn import functional

from tectum.models.spec import DecoderSpec
from tectum.runtime.arithmetic import ceil_div
from tectum.runtime.errors import StartupError


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1

    def share(self, total: int, granule: int = 1) -> slice:
        """Whole granules, spread as evenly as they go."""
        granules = ceil_div(total, granule)
        if granules < self.count:
            raise StartupError(
                f"--tensor-parallel-size is {self.count}, but a layer of {total} features has "
                f"only {granules} parts of {granule}"
            )
        start, end = (
            granules * rank // self.count * granule for rank in (self.rank, self.rank + 1)
        )
        return slice(start, min(end, total))

    def query_features(self, spec: DecoderSpec) -> slice:
        return self.share(spec.heads * spec.head_size, spec.head_size)

    def key_features(self, spec: DecoderSpec) -> slice:
        first = self.rank * spec.kv_heads // self.count
        return slice(first * spec.head_size, (first + self.kv_heads(spec)) * spec.head_size)

    def kv_heads(self, spec: DecoderSpec) -> int:
        """With more ranks than key heads, several ranks each hold a copy of one."""
        sizes = [n for n in range(1, spec.heads + 1) if spec.heads % n == 0]
        sizes = [n for n in sizes if spec.kv_heads % n == 0 or n % spec.kv_heads == 0]
        if self.count not in sizes:
            raise StartupError(
                f"--tensor-parallel-size is {self.count}, but {spec.heads} heads and "
                f"{spec.kv_heads} key heads can be split only among {', '.join(map(str, sizes))}"
            )
        return max(1, spec.kv_heads // self.count)

    def all_reduce(self, part: Tensor) -> Tensor:
        if part.is_cpu:  # gloo's order of adding depends on a row's place in the batch.
            first, *rest = self._all(part)
            return sum(rest, first)
        distributed.all_reduce(part)
        return part

    def all_gather(self, part: Tensor, total: int) -> Tensor:
        """Each rank's `share` of the columns, side by side."""
        shares = [Ranks(rank, self.count).share(total) for rank in range(self.count)]
        parts = self._all(functional.pad(part, (0, ceil_div(total, self.count) - part.shape[1])))
        return torch.cat([p[:, : s.stop - s.start] for p, s in zip(parts, shares, strict=True)], 1)

    def broadcast(self, tensor: Tensor) -> Tensor:
        if self.count > 1:
            distributed.broadcast(tensor, 0)
        return tensor

    def all_reduce_min(self, value: int, device: torch.device) -> int:
        return (
            min(map(int, self._all(torch.tensor([value], device=device))))
            if self.count > 1
            else value
        )

    def _all(self, part: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(part) for _ in range(self.count)]
        distributed.all_gather(parts, part)
        return parts


ALONE = Ranks()
