"""What a decoder is given for one step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from tectum.models.layers.linear import AdapterRows
from tectum_kernels import KvPages, PagedBatch, StateBatch, StatePages, Transfers


@dataclass(frozen=True, slots=True)
class LayerState:
    """Where a recurrent layer's states lie: vLLM's conv_state and ssm_state."""

    conv: StatePages
    delta: StatePages


@dataclass(frozen=True, slots=True)
class WindowPages:
    """The pages of a layer with a sliding window, and which of the window's tables finds them."""

    pages: KvPages
    table: int


LayerCache = KvPages | WindowPages | LayerState


@dataclass(frozen=True, slots=True)
class WindowBatch:
    """The sliding layers' metadata. They fill several blocks, so a sequence has several tables."""

    slot_mappings: Tensor  # [tables, rows]
    page_tables: Tensor  # [tables, sequences, pages]
    attention: PagedBatch  # With the first table.

    def uploaded(self, transfers: Transfers) -> "WindowBatch":
        upload = transfers.upload
        return WindowBatch(
            upload(self.slot_mappings), upload(self.page_tables), self.attention.moved(upload)
        )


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


# The part of a layer that reads where the batch's sequences begin and end, such as attention. It
# is given the batch and then tensors of rows, and returns one more of them.
Mixer = Callable[..., Tensor]


@dataclass(frozen=True, slots=True)
class DecoderBatch:
    """The tokens of one step, a row for each, from any number of sequences end to end."""

    token_ids: Tensor
    positions: Tensor  # int32 [axes, rows]
    # Multimodal embeddings, each with the first of the rows whose tokens it replaces.
    media: Sequence[tuple[int, Tensor]]
    slot_mapping: Tensor  # Where each row's key and value go in the KV cache.
    attention: PagedBatch
    adapters: AdapterRows = None
    cross: CrossBatch | None = None
    states: StateBatch | None = None  # Given if the model has recurrent layers.
    window: WindowBatch | None = None  # Given if the model has a sliding window.
    # Given while the step is captured in pieces. It takes the arguments of `mix`.
    between_pieces: Callable[[Mixer, int, Sequence[Tensor]], Tensor] | None = None

    def mix(self, mixer: Mixer, width: int, *inputs: Tensor) -> Tensor:
        """Run a mixer whose result is this wide. A piecewise graph leaves it out."""
        if self.between_pieces:
            return self.between_pieces(mixer, width, inputs)
        return mixer(self, *inputs)

    def attention_in(self, cache: LayerCache) -> tuple[KvPages, Tensor, PagedBatch]:
        """A self-attention layer's pages, its slot mapping and its attention metadata."""
        if isinstance(cache, KvPages):
            return cache, self.slot_mapping, self.attention
        assert isinstance(cache, WindowPages)
        assert self.window is not None
        page_table = self.window.page_tables.unbind()[cache.table]
        attention = replace(self.window.attention, page_table=page_table)
        return cache.pages, self.window.slot_mappings.unbind()[cache.table], attention

    def uploaded(self, transfers: Transfers) -> "DecoderBatch":
        upload = transfers.upload
        return DecoderBatch(
            upload(self.token_ids),
            upload(self.positions),
            [(row, transfers.upload_aside(embeddings)) for row, embeddings in self.media],
            upload(self.slot_mapping),
            self.attention.moved(upload),
            uploaded_rows(self.adapters, transfers),
            self.cross.uploaded(transfers) if self.cross else None,
            self.states.moved(upload) if self.states else None,
            self.window.uploaded(transfers) if self.window else None,
        )


def uploaded_rows(adapters: AdapterRows, transfers: Transfers) -> AdapterRows:
    return adapters.moved(transfers.upload) if adapters else None
