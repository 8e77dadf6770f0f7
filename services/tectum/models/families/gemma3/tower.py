"""The SigLIP tower, and the projector that pools its patches into tokens."""

from collections.abc import Sequence

from torch import Tensor

from tectum.models.families.gemma3.spec import Gemma3Spec
from tectum.models.layers.linear import Linear
from tectum.models.layers.norm import Norm
from tectum.models.layers.siglip import Siglip
from tectum.models.layers.vision import PixelShape, average_pooled
from tectum.models.loading.loader import Loader
from tectum.protocol.plan import Pixels


class Gemma3Tower:
    def __init__(self, loader: Loader, spec: Gemma3Spec) -> None:
        self._spec = spec
        self.smallest_shape = (1, spec.image_size, spec.image_size)
        tower = spec.tower
        root = loader.find("vision_tower", "model.vision_tower")
        name = loader.find(f"{root}.vision_model", root)
        self._siglip = Siglip(loader, name, tower, spec.image_size)
        projector = loader.find("multi_modal_projector", "model.multi_modal_projector")
        self._norm = Norm(
            loader, f"{projector}.mm_soft_emb_norm", tower.hidden_size, tower.norm_epsilon, offset=1
        )
        # This is a bare parameter and not a layer, so no format quantizes it.
        weight = loader.view(
            f"{projector}.mm_input_projection_weight", tower.hidden_size, spec.decoder.hidden_size
        )
        self._projection = Linear(loader.backend, loader.backend.pack(weight.T.contiguous()))

    def rows_for(self, shape: PixelShape, layout: tuple[int, ...]) -> int | None:
        return self._spec.tokens_per_side**2 if shape == self.smallest_shape else None

    def encode(self, units: Sequence[Pixels]) -> Sequence[Tensor]:
        grids = self._siglip(units).float()
        pooled = average_pooled(grids, grids.shape[1] // self._spec.tokens_per_side)
        return self._projection(self._norm(pooled)).chunk(len(units))


load_tower = Gemma3Tower
