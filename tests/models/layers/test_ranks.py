from dataclasses import replace
from itertools import pairwise

import pytest

from tectum.models.layers.ranks import Ranks
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import RegisteredModel
from tectum.runtime.errors import StartupError


def test_a_size_that_cannot_split_the_heads_is_refused_with_those_that_can(tiny):
    spec = RegisteredModel(Checkpoint(tiny("qwen2"))).spec.decoder
    with pytest.raises(StartupError, match=r"is 3, but 4 heads and 2 key heads .* among 1, 2, 4$"):
        Ranks(0, 3).kv_heads(spec)
    assert [Ranks(rank, 4).kv_shard(spec).start for rank in range(4)] == [0, 0, 16, 16]


def test_both_kinds_of_layer_must_split_and_each_has_its_own_kv_heads(tiny):
    spec = RegisteredModel(Checkpoint(tiny("gemma4"))).spec.decoder
    spec = replace(spec, heads=12, sliding_window=replace(spec.sliding_window, kv_heads=4))
    assert [Ranks(0, 2).kv_heads(spec.of_layer(index)) for index in (0, 1)] == [2, 1]
    with pytest.raises(StartupError, match=r"4 key heads in sliding layers .* among 1, 2, 4, 12$"):
        Ranks(0, 3).kv_heads(spec)


@pytest.mark.parametrize(
    ("total", "alignment", "bounds"), [(96, 16, [0, 32, 64, 96]), (70, 16, [0, 16, 48, 70])]
)
def test_shards_are_aligned_and_cover_every_feature_once(total, alignment, bounds):
    shards = [Ranks(rank, 3).shard(total, alignment) for rank in range(3)]
    assert shards == [slice(start, end) for start, end in pairwise(bounds)]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("qwen3_5", "2 key heads of linear attention can"),
        ("qwen3_moe", "experts of 48 features can"),
    ],
)
def test_a_size_that_fits_the_attention_but_not_the_other_layers_is_refused(tiny, name, cause):
    spec = RegisteredModel(Checkpoint(tiny(name))).spec.decoder
    assert Ranks(0, 2).kv_heads(spec) == 1
    with pytest.raises(StartupError, match=f"is 4, but .* {cause} be split only among 1, 2$"):
        Ranks(0, 4).kv_heads(spec)
