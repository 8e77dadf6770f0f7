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


@pytest.mark.parametrize(
    ("total", "alignment", "bounds"), [(96, 16, [0, 32, 64, 96]), (70, 16, [0, 16, 48, 70])]
)
def test_shards_are_aligned_and_cover_every_feature_once(total, alignment, bounds):
    shards = [Ranks(rank, 3).shard(total, alignment) for rank in range(3)]
    assert shards == [slice(start, end) for start, end in pairwise(bounds)]
