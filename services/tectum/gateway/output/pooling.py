"""From the vectors that decode pooled to embeddings, and to a ranking."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float32]


def as_embedding(pooled: Vector, dimensions: int | None, *, normalize: bool) -> Vector:
    """It is shortened first, as a Matryoshka model expects."""
    shortened = pooled[:dimensions]
    if not normalize:
        return shortened
    wide = shortened.astype(np.float64)
    length = math.sqrt(np.square(wide).sum())
    return (wide / (length or 1)).astype(np.float32)


def ranking(logits: Sequence[Vector], top_n: int | None) -> list[tuple[int, float]]:
    """Each document's index and score, best first. A vector is the logits of "yes" and "no"."""
    margins = [float(yes_no[0]) - float(yes_no[1:].sum()) for yes_no in logits]
    # By the margins, because the best documents' scores can all round to 1.
    best = sorted(range(len(margins)), key=lambda index: -margins[index])[:top_n]
    return [(index, _sigmoid(margins[index])) for index in best]


def _sigmoid(x: float) -> float:
    return math.exp(-np.logaddexp(0, -x))
