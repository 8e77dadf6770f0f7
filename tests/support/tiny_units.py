"""Each family's tiny tower, and units of different sizes and kinds for it."""

import numpy as np

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.loading.loader import TOWER_INT8_GROUP, Loader
from tectum.models.loading.tensor_files import TensorFiles
from tectum.models.quantization.methods import method_of
from tectum.models.registry import RegisteredModel
from tectum.protocol.plan import Pixels
from tests.support import tiny_families


def _any_size(side, frames):
    """With a single token, whole and cut windows, and both images and video."""
    grids = [(1, 2, 3), (frames, 1, 1), (1, 5, 4), (frames, 3, 7), (1, 1, 2)]
    return [((count, down * side, across * side), ()) for count, down, across in grids]


# Each unit's frames or tiles, height and width, and its layout.
SHAPES = {
    "smolvlm": [((1, 32, 32), ())] * 3,
    "gemma3": [((1, 32, 32), ())] * 3,
    "qwen2_vl": _any_size(28, 2),
    "qwen2_5_vl": _any_size(28, 2),
    "qwen3_vl": _any_size(32, 2),
    "glm_ocr": _any_size(28, 2),
    "gemma4": _any_size(12, 1),
    "gemma4_e2b": _any_size(12, 1),
    "mllama": [((1, *size), ()) for size in [(56, 112), (56, 56), (112, 112), (168, 56)]],
    "llava_next_video": [
        ((3, 56, 56), (1, 2, 1, 0)),
        ((1, 56, 56), ()),
        ((5, 56, 56), (2, 2, 0, 1)),
        ((1, 56, 56), ()),
    ],
}


def varied_units(family):
    rng = np.random.default_rng(0)
    return [
        Pixels(rng.integers(256, size=(*shape, 3), dtype=np.uint8), layout)
        for shape, layout in SHAPES[family]
    ]


def write_model(family, folder):
    write = tiny_families.smolvlm if family == "smolvlm" else tiny_families.FAMILIES[family]
    return RegisteredModel(Checkpoint(write(folder)))


def load_tower(model, backend, int8=False):
    tensors = TensorFiles(model.checkpoint.weight_files())
    method = method_of(model.checkpoint)
    loader = Loader(tensors, backend, method, int8=int8, int8_group_size=TOWER_INT8_GROUP)
    return model.load_tower(loader)
