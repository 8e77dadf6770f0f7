import pytest
import torch

from tectum.decode.engine.runner_api import BlockCopy, CopyKind
from tectum.decode.runner.kv_layout import KvLayout
from tectum.decode.runner.kv_tensors import KvTensors, power_of_two_pieces
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import RegisteredModel
from tectum_kernels.reference import ReferenceBackend


@pytest.mark.parametrize("block_bytes", [917_504, 2**20, 2**20 + 2, 5_000_000])
@pytest.mark.parametrize("gib", [0, 1, 17, 100])
def test_swap_space_pins_under_a_hundredth_more_than_it_was_given(gib, block_bytes):
    blocks = gib * 2**30 // block_bytes
    pieces = power_of_two_pieces(blocks, block_bytes)
    assert sum(pieces) == blocks
    pinned = sum(2 ** (count * block_bytes - 1).bit_length() for count in pieces)
    assert pinned <= 1.01 * gib * 2**30


def test_blocks_come_back_from_any_piece_of_the_swap_space(tiny_llama):
    spec = RegisteredModel(Checkpoint(tiny_llama)).spec.decoder
    cache = KvTensors(KvLayout(spec, ReferenceBackend(torch.float32), 16), 8, num_swap_blocks=7)
    assert len(cache._swap) > 1
    by_block = cache.layers[0].keys.unflatten(1, (8, -1)).normal_()
    before = by_block.clone()
    cache.copy_blocks(BlockCopy(CopyKind.SWAP_OUT, (0, 1, 2, 3), (6, 0, 5, 1)))
    cache.copy_blocks(BlockCopy(CopyKind.SWAP_IN, (1, 5, 0, 6), (4, 5, 6, 7)))
    assert torch.equal(by_block[:, 4:], before[:, :4].flip(1))
