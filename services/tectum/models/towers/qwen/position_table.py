"""Learned positions for a square grid, which are stretched bilinearly over each unit's patches."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from tectum.models.layers.patches import Indices, upload
from tectum.models.loading.loader import Loader


class PositionTable:
    def __init__(self, loader: Loader, name: str, side: int, features: int) -> None:
        self._backend = loader.backend
        self._side = side
        self._table = loader.tensor(f"{name}.weight", side**2, features)

    def add_to(
        self, residual: Tensor, grids: Sequence[tuple[int, int]], orders: Sequence[Indices]
    ) -> None:
        """The rows are the patches of each grid in turn, in its order."""
        if self._backend.is_asynchronous:
            self._add_corners(residual, grids, orders)
            return
        # A CPU's embeddings keep their bits from release to release, and torch rounds its own way.
        table = self._table.view(1, self._side, self._side, -1).movedim(-1, 1)
        by_unit = residual.split_with_sizes([len(order) for order in orders])
        for rows, grid, order in zip(by_unit, grids, orders, strict=True):
            stretched = functional.interpolate(table, grid, mode="bilinear", align_corners=True)
            rows += stretched.flatten(2)[0].T[torch.from_numpy(order)]

    def _add_corners(
        self, residual: Tensor, grids: Sequence[tuple[int, int]], orders: Sequence[Indices]
    ) -> None:
        """Each patch gets a weighted sum of the four entries around it."""
        entries, weights = [], []
        for (height, width), order in zip(grids, orders, strict=True):
            lines, columns = np.divmod(order, width)
            near_lines, line_weights = self._neighbours(lines, height)
            near_columns, column_weights = self._neighbours(columns, width)
            entries.append((near_lines[:, None] * self._side + near_columns).reshape(4, -1))
            weights.append((line_weights[:, None] * column_weights).reshape(4, -1))
        corners = upload(np.concatenate(entries, axis=1, dtype=np.int32), self._backend)
        shares = upload(np.concatenate(weights, axis=1, dtype=np.float32), self._backend)
        for corner, share in zip(corners, shares, strict=True):
            residual.addcmul_(self._table.index_select(0, corner), share[:, None])

    def _neighbours(self, places: Indices, length: int) -> tuple[Indices, NDArray[np.float64]]:
        """On one axis, the entries before and after each place, and their weights."""
        exact = places * (self._side - 1) / max(1, length - 1)
        before = exact.astype(np.intp)
        after, fraction = np.minimum(before + 1, self._side - 1), exact - before
        return np.stack([before, after]), np.stack([1 - fraction, fraction])
