"""Our model modules without the services, for comparisons that need whole rows of logits."""

import numpy as np
import torch

from tectum.models.layers.decoder import DecoderBatch
from tectum.models.layers.loader import Loader
from tectum.protocol.plan import consecutive_positions
from tectum_kernels import KvPages, PagedBatch, cpu


class InProcess:
    def __init__(self, model, backend):
        cpu.set_thread_count(2)
        loader = Loader(model.checkpoint, backend)
        self.decoder = model.load_decoder(loader)
        self.tower = model.load_tower(loader) if model.family.takes_media else None

    def logits(self, token_ids, scored, tiles=(), unit_token_id=None):
        """The logits after each of the last `scored` tokens."""
        spec, backend, length = self.decoder.spec, self.decoder.backend, len(token_ids)
        embeddings = [self.tower.encode([tile])[0] for tile in tiles]
        places = iter(np.flatnonzero(np.array(token_ids) == unit_token_id).tolist())
        media = [([next(places) for _ in rows][0], rows) for rows in embeddings]  # noqa: RUF015

        page_size = -(-length // 16) * 16
        shape = (spec.layers, 2, spec.kv_heads, backend.page_elements(page_size, spec.head_size))
        storage = torch.empty(shape, dtype=backend.dtype)
        cache = [KvPages(keys, values, page_size, spec.head_size) for keys, values in storage]
        rows = torch.arange(length, dtype=torch.int32)
        ranges = torch.stack([0 * rows, rows + 1], dim=1)
        attention = PagedBatch(torch.tensor([0, length]).int(), torch.zeros(1, 1).int(), ranges)
        positions = consecutive_positions(length)
        batch = DecoderBatch(
            torch.tensor(token_ids), positions, media, rows, attention, rows[-scored:]
        )
        return self.decoder(batch, cache)
