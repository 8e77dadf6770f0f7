"""The SigLIP tower and the connector that folds its patches into tokens."""

from collections.abc import Sequence

from torch import Tensor

from tectum.models.families.smolvlm.spec import SmolVlmSpec
from tectum.models.layers.siglip import Siglip
from tectum.models.layers.vision import PixelShape, squares
from tectum.models.loading.loader import Loader
from tectum.protocol.plan import Pixels


class SmolVlmTower:
    def __init__(self, loader: Loader, spec: SmolVlmSpec) -> None:
        self._spec = spec
        self.smallest_shape = (1, spec.tile_size, spec.tile_size)
        self._siglip = Siglip(loader, "model.vision_model", spec.tower, spec.tile_size)
        connector = {"model.connector.modality_projection.proj": spec.decoder.hidden_size}
        inputs = spec.tower.hidden_size * spec.merge**2
        self._connector = loader.linear(connector, inputs, bias=False, allow_int8=False)

    def rows_for(self, shape: PixelShape, layout: tuple[int, ...]) -> int | None:
        return self._spec.tokens_per_side**2 if shape == self.smallest_shape else None

    def encode(self, units: Sequence[Pixels]) -> Sequence[Tensor]:
        merged = squares(self._siglip(units), self._spec.merge).flatten(1)
        return self._connector(merged).chunk(len(units))


load_tower = SmolVlmTower
