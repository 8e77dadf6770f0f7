"""What a decoder is given for one step."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tectum.models.layers.linear import AdapterRows
from tectum_kernels import KvPages, PagedBatch, StateBatch, StatePages, Transfers


@dataclass(frozen=True, slots=True)
class LayerState:
    """Where a recurrent layer's states lie: vLLM's conv_state and ssm_state."""

    conv: StatePages
    delta: StatePages


LayerCache = KvPages | LayerState


@dataclass(frozen=True, slots=True)
class CrossBatch:
    """The rows of the requests that have cross keys. Its other fields count only those rows."""

    rows: Tensor
    attention: PagedBatch
    adapters: AdapterRows
    after_a_unit: Tensor  # float32 [rows, 1]: 0 before the request's first unit, else 1.

    def uploaded(self, transfers: Transfers) -> "CrossBatch":
        return CrossBatch(
            transfers.upload(self.rows),
            self.attention.moved(transfers.upload),
            uploaded_rows(self.adapters, transfers),
            transfers.upload(self.after_a_unit),
        )


@dataclass(frozen=True, slots=True)
class DecoderBatch:
    """The tokens of one step, a row for each, from any number of sequences end to end."""

    token_ids: Tensor
    positions: NDArray[np.int32]  # [axes, rows]
    # Multimodal embeddings, each with the first of the rows whose tokens it replaces.
    media: Sequence[tuple[int, Tensor]]
    slot_mapping: Tensor  # Where each row's key and value go in the KV cache.
    attention: PagedBatch
    adapters: AdapterRows = ()
    cross: CrossBatch | None = None
    states: StateBatch | None = None  # Given if the model has recurrent layers.

    def uploaded(self, transfers: Transfers) -> "DecoderBatch":
        upload = transfers.upload
        return DecoderBatch(
            upload(self.token_ids),
            self.positions,
            [(row, transfers.upload_aside(embeddings)) for row, embeddings in self.media],
            upload(self.slot_mapping),
            self.attention.moved(upload),
            uploaded_rows(self.adapters, transfers),
            self.cross.uploaded(transfers) if self.cross else None,
            self.states.moved(upload) if self.states else None,
        )


def uploaded_rows(adapters: AdapterRows, transfers: Transfers) -> AdapterRows:
    return [(name, transfers.upload(rows)) for name, rows in adapters]
