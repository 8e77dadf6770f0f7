from itertools import pairwise

import pytest
import torch

from tectum.decode.runner.kv_layout import KvLayout
from tectum.decode.runner.kv_tensors import KvTensors
from tectum.models.layers.batch import WindowPages
from tectum.models.layers.ranks import Ranks
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import RegisteredModel
from tectum_kernels.cpu import CpuBackend
from tests.support.published import SHARED_CHECKPOINTS

pytestmark = pytest.mark.skipif(
    not SHARED_CHECKPOINTS.is_dir(), reason="../shared/checkpoints is missing"
)


def layout_of(name, ranks=1, **options):
    spec = RegisteredModel(Checkpoint(SHARED_CHECKPOINTS / name)).spec.decoder
    return KvLayout(spec, CpuBackend(torch.bfloat16), 16, Ranks(0, ranks), **options)


@pytest.mark.parametrize(
    ("name", "ranks", "token_bytes", "sliding_blocks"),
    [
        ("gemma-3-4b-it", 1, 5 * 4 * 256 * 4, 6),
        ("gemma-4-E2B-it", 1, 3 * 512 * 4, 2),  # Its last 20 layers have no keys of their own.
        ("gemma-4-26B-A4B-it", 1, 3 * 8 * 256 * 4, 9),  # Padded to hold three sliding layers.
        ("gemma-4-26B-A4B-it", 4, 5 * 512 * 4, 5),
    ],
)
def test_every_page_of_every_layer_has_a_place_of_its_own_in_a_block(
    name, ranks, token_bytes, sliding_blocks
):
    layout = layout_of(name, ranks)
    assert (layout.block_bytes, layout.sliding_blocks) == (16 * token_bytes, sliding_blocks)

    cache = KvTensors(layout, 1 + sliding_blocks)
    own_pages = {}
    for index in layout.full_layers + layout.sliding_layers:
        pages, number = cache.layers[index], 0
        if isinstance(pages, WindowPages):
            pages, number = pages.pages, (1 + pages.table) * cache.window_page_stride
        for memory in (pages.keys, pages.values):
            for head in memory.unflatten(1, (-1, 16 * pages.head_size))[:, number]:
                own_pages[head.data_ptr()] = own_pages.get(head.data_ptr(), 0) + head.nbytes
    starts = sorted(own_pages)
    assert all(a + own_pages[a] <= b for a, b in pairwise(starts))


@pytest.mark.parametrize("name", ["gemma-4-E2B-it", "Qwen3.5-0.8B", "Qwen3-VL-4B-Instruct"])
def test_an_fp8_block_is_half_as_large_and_a_recurrent_state_stays_as_it_is(name):
    usual, fp8 = layout_of(name), layout_of(name, fp8=True)
    assert 2 * fp8.block_bytes == usual.block_bytes
    assert 2 * usual.state_blocks - fp8.state_blocks in (0, 1)
