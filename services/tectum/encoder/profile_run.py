"""The profile run: an encoder measures its peak on a GPU by encoding a dummy batch."""

from collections.abc import Callable, Sequence

import torch
from PIL import Image

from tectum.models.loading import gpu_memory
from tectum.models.planner import Cut
from tectum.models.registry import RegisteredModel
from tectum.protocol.plan import Pixels
from tectum.runtime.errors import StartupError
from tectum.runtime.settings import Settings

_SIDE = 4096  # No family's unit has more pixels than a square with this side.


def profile_run(
    model: RegisteredModel,
    settings: Settings,
    encode: Callable[[Sequence[Pixels]], object],
    device: torch.device,
    batch_rows: int,
) -> int:
    """The most GPU memory that the encoder will take, in bytes. On a CPU, nothing is run."""
    if device.type != "cuda":
        return 0
    encode(dummy_batch(model, settings, batch_rows))
    return gpu_memory.peak_bytes(device)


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
