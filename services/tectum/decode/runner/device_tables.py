"""The block tables, which stay on the device from step to step. A step brings only its changes."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tectum_kernels import Backend


@dataclass(frozen=True, slots=True)
class TableUpdate:
    changes: Tensor  # int32 [2, changes]: flat indices into the tables, and their new pages.
    seats: Tensor  # int32 [sequences]: the table of each of the pass's sequences.
    width: int  # The most pages that any of them reads.


class DeviceBlockTables:
    def __init__(self, seats: int, max_blocks: int, backend: Backend) -> None:
        self.shape = seats, max_blocks
        self._transfers = backend.transfers
        # numpy's zeros take no memory on the host until they are written.
        self.pages = torch.from_numpy(np.zeros(self.shape, np.int32)).to(backend.device)
        self._flat = self.pages.view(-1)

    def apply(self, update: TableUpdate) -> None:
        if update.changes.shape[1]:
            indices, pages = self._transfers.upload(update.changes)
            self._flat[indices] = pages

    def page_table(self, update: TableUpdate) -> Tensor:
        return self.pages[:, : update.width].index_select(0, self._transfers.upload(update.seats))
