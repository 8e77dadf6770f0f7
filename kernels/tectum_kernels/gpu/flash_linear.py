"""flash-linear-attention's chunked gated delta rule, for the prefills of a step.

It works on 64 rows at a time with tensor cores, where our recurrence takes them one by one. It
knows nothing of pages, so the states are copied out for it and back.
"""

import importlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from tectum_kernels.gpu.states import gather_states, scatter_states
from tectum_kernels.recurrent import DeltaRuleWeights, StateBatch, StatePages
from tectum_kernels.transfers import Transfers

logger = logging.getLogger(__name__)

# The function ignores keywords that it does not know, so an older version might read our states
# transposed, and give no error.
_OLDEST_VERSION = "0.6.2"
_CHUNK_SIZE = 64


@dataclass(frozen=True, slots=True)
class Prefills:
    """The sequences of `batch` that have several rows, packed as a batch of their own."""

    batch: StateBatch
    rows: Tensor
    sources: Tensor
    targets: Tensor
    cu_seqlens: Tensor
    # [chunks, 2]: each chunk's sequence, and its number in that sequence. If it is not given, the
    # library waits for the device in every layer to work it out.
    chunk_indices: Tensor

    @classmethod
    def of(cls, batch: StateBatch, transfers: Transfers) -> Self:
        """This waits for the device only if the batch was made there, and not moved there."""
        on_host = batch.host_row_starts
        lengths = (batch.row_starts.cpu() if on_host is None else on_host).diff()
        is_prefill = lengths > 1
        sequences = transfers.upload(is_prefill.nonzero().flatten())
        rows = is_prefill.repeat_interleave(lengths).nonzero().flatten()
        chunks = [
            (sequence, start // _CHUNK_SIZE)
            for sequence, length in enumerate(lengths[is_prefill].tolist())
            for start in range(0, length, _CHUNK_SIZE)
        ]
        return cls(
            batch,
            transfers.upload(rows),
            batch.sources[sequences],
            batch.targets[sequences],
            transfers.upload(functional.pad(lengths[is_prefill].cumsum(0), (1, 0))),
            transfers.upload(torch.tensor(chunks)),
        )


class FlashLinear:
    name = "flash-linear-attention"

    def __init__(self, chunk_gated_delta_rule: Callable[..., tuple[Tensor, Tensor]]) -> None:
        self._chunk_gated_delta_rule = chunk_gated_delta_rule

    @staticmethod
    def takes(dtype: torch.dtype, key_head_size: int) -> bool:
        """In float32 it would round its products to TF32."""
        return dtype.itemsize == 2 and key_head_size <= 256

    def gated_delta_rule(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        a: Tensor,
        b: Tensor,
        weights: DeltaRuleWeights,
        state: StatePages,
        prefills: Prefills,
    ) -> Tensor:
        """The results of `prefills.rows` alone."""
        heads, key_size = a.shape[1], weights.key_head_size
        value_size = values.shape[1] // heads
        queries, keys, values, a, b = (
            x[prefills.rows][None] for x in (queries, keys, values, a, b)
        )
        out, states = self._chunk_gated_delta_rule(
            q=queries.unflatten(2, (-1, key_size)),
            k=keys.unflatten(2, (-1, key_size)),
            v=values.unflatten(2, (heads, value_size)),
            g=-weights.decay_rate * functional.softplus(a.float() + weights.dt_bias),
            beta=b.float().sigmoid(),
            initial_state=gather_states(state, prefills.sources, heads, value_size, key_size),
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            state_v_first=True,
            cu_seqlens=prefills.cu_seqlens,
            chunk_indices=prefills.chunk_indices,
            chunk_size=_CHUNK_SIZE,
        )
        scatter_states(states, state, prefills.targets)
        return out[0].flatten(1)


def installed_flash_linear() -> FlashLinear | None:
    try:
        version = importlib.import_module("fla").__version__
        if _numbers(version) < _numbers(_OLDEST_VERSION):
            raise ImportError(f"its version is {version}, under {_OLDEST_VERSION}")
        operations = importlib.import_module("fla.ops.gated_delta_rule")
        return FlashLinear(operations.chunk_gated_delta_rule)
    except Exception as error:  # Often it is made for another Triton.
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == "fla"
        if not is_absent:
            logger.warning("%s is installed but cannot be used: %s", FlashLinear.name, error)
        return None


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".") if part.isdigit()]
