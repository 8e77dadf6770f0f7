"""Tensor parallelism: which shard of each layer this process holds, and the collectives."""

from dataclasses import dataclass

import torch
from torch import Tensor, distributed
from torch.nn import functional

from tectum.models.spec import DecoderSpec
from tectum.runtime.arithmetic import ceil_div
from tectum.runtime.errors import StartupError

# A layer's inputs are sharded at multiples of this, or of a quantized group if that is larger.
LEAST_ALIGNMENT = 16


@dataclass(frozen=True)
class Ranks:
    """This process's place in the tensor-parallel group: vLLM's tp_rank and tp_size."""

    rank: int = 0
    count: int = 1

    def shard(self, total: int, alignment: int = 1) -> slice:
        """This rank's part of `total` features. It starts at a multiple of `alignment`."""
        parts = ceil_div(total, alignment)
        if parts < self.count:
            raise StartupError(
                f"--tensor-parallel-size is {self.count}, but a layer of {total} features has "
                f"only {parts} parts of {alignment}"
            )
        first_part = parts * self.rank // self.count
        end_part = parts * (self.rank + 1) // self.count
        return slice(first_part * alignment, min(end_part * alignment, total))

    def query_shard(self, spec: DecoderSpec) -> slice:
        return self.shard(spec.heads * spec.head_size, spec.head_size)

    def kv_shard(self, spec: DecoderSpec) -> slice:
        first = self.rank * spec.kv_heads // self.count
        return slice(first * spec.head_size, (first + self.kv_heads(spec)) * spec.head_size)

    def kv_heads(self, spec: DecoderSpec) -> int:
        """The KV heads of each rank. With more ranks than KV heads, each head is replicated.

        It refuses a count of ranks among which any part of the model cannot be split. For the heads
        of a sliding layer, pass `spec.of_layer(index)`.
        """
        parts = [f"{spec.heads} heads", f"{spec.kv_heads} key heads"]
        sizes = [n for n in range(1, spec.heads + 1) if spec.heads % n == 0]
        sizes = [n for n in sizes if spec.kv_heads % n == 0 or n % spec.kv_heads == 0]
        if (window := spec.sliding_window) and window.kv_heads != spec.kv_heads:
            parts.append(f"{window.kv_heads} key heads in sliding layers")
            sizes = [n for n in sizes if window.kv_heads % n == 0 or n % window.kv_heads == 0]
        if spec.recurrent:
            parts.append(f"{spec.recurrent.key_heads} key heads of linear attention")
            sizes = [n for n in sizes if spec.recurrent.key_heads % n == 0]
        if experts := spec.experts:
            smallest = min(filter(None, [experts.intermediate_size, experts.shared_size]))
            parts.append(f"experts of {smallest} features")
            sizes = [n for n in sizes if n <= ceil_div(smallest, LEAST_ALIGNMENT)]
        if self.count not in sizes:
            raise StartupError(
                f"--tensor-parallel-size is {self.count}, but {' and '.join(parts)} can be split "
                f"only among {', '.join(map(str, sizes))}"
            )
        return max(1, spec.kv_heads // self.count)

    def all_reduce(self, part: Tensor) -> Tensor:
        """The sum over all ranks."""
        if part.is_cpu:
            # gloo's all_reduce adds in an order that depends on a row's place in the batch. Adding
            # in the order of the ranks gives a row the same bits in any batch.
            first, *rest = self._gather(part)
            return sum(rest, first)
        distributed.all_reduce(part)
        return part

    def all_reduce_min(self, value: int, device: torch.device) -> int:
        if self.count == 1:
            return value
        return min(int(each) for each in self._gather(torch.tensor([value], device=device)))

    def all_gather(self, part: Tensor, total: int) -> Tensor:
        """All `total` columns, from each rank's `shard` of them."""
        # Shards may differ in width, and the collective needs them equal.
        padding = ceil_div(total, self.count) - part.shape[1]
        columns = []
        for rank, padded in enumerate(self._gather(functional.pad(part, (0, padding)))):
            shard = Ranks(rank, self.count).shard(total)
            columns.append(padded[:, : shard.stop - shard.start])
        return torch.cat(columns, 1)

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Overwrites `tensor` with rank 0's."""
        if self.count > 1:
            distributed.broadcast(tensor, 0)
        return tensor

    def _gather(self, part: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(part) for _ in range(self.count)]
        distributed.all_gather(parts, part)
        return parts


ALONE = Ranks()
