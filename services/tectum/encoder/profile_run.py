"""The profile run: an encoder on a GPU encodes dummy batches before it is ready.

That measures its peak memory, and compiles every variant of the kernels that a request can need.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from PIL import Image

from tectum.models.layers.vision import Tower
from tectum.models.loading import gpu_memory
from tectum.models.planner import Cut
from tectum.models.registry import RegisteredModel
from tectum.protocol.plan import Pixels
from tectum.runtime.errors import StartupError
from tectum.runtime.settings import Settings

_SIDE = 4096  # No family's unit has more pixels than a square with this side.
# Kernels are chosen by the power of two of a batch's rows, up to a limit that is under this.
_ROWS_OF_ALL_VARIANTS = 512


def profile_run(
    model: RegisteredModel,
    settings: Settings,
    tower: Tower,
    encode: Callable[[Sequence[Pixels]], object],
    device: torch.device,
    batch_rows: int,
) -> int:
    """The most GPU memory that the encoder will take, in bytes. On a CPU, nothing is run."""
    if device.type != "cuda":
        return 0
    for batch in warm_up_batches(model, settings, tower, batch_rows):
        encode(batch)
    return gpu_memory.peak_bytes(device)


def warm_up_batches(
    model: RegisteredModel, settings: Settings, tower: Tower, batch_rows: int
) -> Iterator[list[Pixels]]:
    """A batch of the largest unit, and then of the smallest, from a full batch down to one.

    The small ones may take the most memory: LLaVA's frames have more patches to a row than images.
    """
    yield dummy_batch(model, settings, batch_rows)
    smallest = Pixels(np.zeros((*tower.smallest_shape, 3), np.uint8))
    rows = tower.rows_for(tower.smallest_shape, ())
    assert rows
    full = max(1, max(batch_rows, _ROWS_OF_ALL_VARIANTS) // rows)
    halves = {2**power for power in range(full.bit_length())}
    for count in sorted({full, *halves}, reverse=True):
        yield [smallest] * count


def dummy_batch(model: RegisteredModel, settings: Settings, batch_rows: int) -> list[Pixels]:
    """The largest unit that the server's own options give, as many times as fit in a batch."""
    planner = model.load_planner()
    given = planner.default_options.model_dump() | (settings.mm_processor_kwargs or {})
    try:
        options = planner.default_options.model_validate(given)
    except ValueError as error:
        raise StartupError(f"--mm-processor-kwargs: {error}") from None
    pieces = planner.cut_image(Image.new("RGB", (_SIDE, _SIDE)), options)
    cuts = [piece for piece in pieces if isinstance(piece, Cut)]
    largest = max(cuts, key=lambda cut: cut.shape.rows)
    return [largest.pixels] * max(1, batch_rows // largest.shape.rows)
