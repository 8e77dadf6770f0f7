"""Reduces a prompt's rows to one vector, as they come from the model chunk by chunk."""

import math

import numpy as np
from numpy.typing import NDArray

from tectum.protocol.pooling import PoolingMode


class Pooler:
    def __init__(self, mode: PoolingMode) -> None:
        self._mode = mode
        self._count = 0
        self._total: NDArray[np.float64] | None = None

    def add(self, rows: NDArray[np.float32]) -> None:
        """One row at a time, so that the rounding is the same however the prompt was chunked."""
        combine = np.maximum if self._mode is PoolingMode.MAX else np.add
        for narrow in rows:
            self._count += 1
            row = narrow.astype(np.float64)
            if self._mode is PoolingMode.WEIGHTED_MEAN:
                row *= self._count
            self._total = row if self._total is None else combine(self._total, row)

    def vector(self) -> NDArray[np.float32]:
        assert self._total is not None
        if not np.isfinite(self._total).all():
            raise FloatingPointError("the model produced a value that is not finite")
        divisors = {
            PoolingMode.MEAN: self._count,
            PoolingMode.MEAN_SQRT_LENGTH: math.sqrt(self._count),
            PoolingMode.WEIGHTED_MEAN: self._count * (self._count + 1) / 2,
        }
        return (self._total / divisors.get(self._mode, 1)).astype(np.float32)
