"""The tower as the batcher uses it: pixels in and bytes out, in steps where a unit is large."""

import logging
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tectum.models.layers.vision import AnySizeTower, Tower
from tectum.protocol.plan import Pixels

logger = logging.getLogger(__name__)

# However slow the processor, an image keeps this many tokens.
_FEWEST_ROWS = 256


class TowerRunner:
    def __init__(self, tower: Tower, batch_rows: int) -> None:
        self._tower = tower
        self._batch_rows = batch_rows

    @torch.inference_mode()
    def encode(self, units: Sequence[Pixels]) -> list[bytes]:
        embeddings = self._tower.encode(units)
        # One copy brings the whole batch to the host, so that a GPU is waited for only once.
        on_host = torch.cat(list(embeddings)).cpu()
        return [_to_bytes(rows) for rows in on_host.split_with_sizes([*map(len, embeddings)])]

    @torch.inference_mode()  # On a generator this covers each step, whichever thread runs it.
    def encode_in_steps(self, units: Sequence[Pixels]) -> Iterator[list[bytes] | None]:
        first = units[0]
        frames, height, width, _ = first.rgb.shape
        rows = self._tower.rows_for((frames, height, width), first.layout) or 0
        # A unit that is larger than a batch is always alone in one.
        if isinstance(self._tower, AnySizeTower) and rows > max(self._batch_rows, _FEWEST_ROWS):
            for embedding in self._tower.encode_in_steps([first]):
                yield None if embedding is None else [_to_bytes(embedding)]
        else:
            yield self.encode(units)

    @torch.inference_mode()
    def max_unit_rows(self, seconds: float) -> int:
        """The largest unit that this machine encodes in so many seconds, or 0 for any.

        It is a power of two, so that pods on the same hardware agree in spite of noise.
        """
        if not isinstance(self._tower, AnySizeTower):
            return 0
        largest = self._tower.largest_unit_rows
        estimate_seconds = self._tower.measure_speed()
        if estimate_seconds(largest) <= seconds:
            return 0
        rows = _FEWEST_ROWS
        while estimate_seconds(2 * rows) <= seconds:
            rows *= 2
        logger.warning(
            "an image of %d tokens would take about %.0f s here, so larger ones than %d tokens "
            "are scaled down (--max-unit-seconds)",
            largest,
            estimate_seconds(largest),
            rows,
        )
        return rows


def _to_bytes(rows: Tensor) -> bytes:
    return rows.cpu().contiguous().view(torch.uint8).numpy().tobytes()
