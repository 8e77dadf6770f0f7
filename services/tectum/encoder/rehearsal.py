"""The batch on which an encoder measures its peak on a GPU."""

from PIL import Image

from tectum.models.planner import Cut
from tectum.models.registry import Model
from tectum.protocol.plan import Pixels
from tectum.runtime.errors import StartupError
from tectum.runtime.settings import Settings

_SIDE = 4096  # No family's unit has more pixels than this square.


def largest_batch(model: Model, settings: Settings, batch_rows: int) -> list[Pixels]:
    """The largest unit that the server's own options give, as many times as share a batch."""
    planner = model.load_planner()
    given = planner.default_options.model_dump() | (settings.mm_processor_kwargs or {})
    try:
        options = planner.default_options.model_validate(given)
    except ValueError as error:
        raise StartupError(f"--mm-processor-kwargs: {error}") from None
    pieces = planner.cut_image(Image.new("RGB", (_SIDE, _SIDE)), options)
    cut = max((p for p in pieces if isinstance(p, Cut)), key=lambda cut: cut.shape.rows)
    return [cut.pixels] * max(1, batch_rows // cut.shape.rows)
