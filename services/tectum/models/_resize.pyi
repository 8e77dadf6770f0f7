"""Built from kernels/csrc/resize.cpp."""

import numpy as np
from numpy.typing import NDArray

WEIGHT_BITS: int

def resize_into(
    target: NDArray[np.uint8],
    source: object,
    source_width: int,
    source_height: int,
    across: NDArray[np.int32] | None,
    down: NDArray[np.int32] | None,
    down_first: bool,
    top: int = 0,
) -> None: ...
