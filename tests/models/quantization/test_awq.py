import pytest

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.loading.weights import open_weights
from tectum.models.registry import RegisteredModel
from tectum.runtime.settings import Settings
from tests.support import tiny_families
from tests.support.fine_tunes import awq


@pytest.mark.parametrize("group_size", [32, 128])
def test_quantized_layers_take_under_35_percent_of_their_bfloat16_size(tmp_path, group_size):
    source = tiny_families.qwen2(tmp_path / "source", hidden_size=128, intermediate_size=256)
    sizes = []
    for folder in awq(source, tmp_path, group_size):
        loader, _ = open_weights(RegisteredModel(Checkpoint(folder)), Settings())
        layer = loader.linear({"model.layers.0.mlp.up_proj": 256}, 128, bias=False)
        sizes.append(layer.weights.weight.nbytes)
    assert sizes[1] == 256 * 128 * 2
    assert sizes[0] < 0.35 * sizes[1]
