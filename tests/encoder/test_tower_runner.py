import numpy as np

from tectum.encoder.tower_runner import TowerRunner
from tectum.models.layers import vision
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import RegisteredModel
from tectum.protocol.plan import Pixels
from tests.support.in_process import InProcess


def test_a_large_image_can_be_interrupted_after_each_head_and_keeps_its_bits(tiny, monkeypatch):
    runner = TowerRunner(InProcess(RegisteredModel(Checkpoint(tiny("qwen2_5_vl")))).tower, 64)
    photo = Pixels(np.random.default_rng(0).integers(0, 256, (1, 896, 952, 3), np.uint8))
    *pauses, by_head = runner.encode_in_steps([photo])
    monkeypatch.setattr(vision, "_MOST_PATCHES_AT_ONCE", 10**6)
    *pauses_between_blocks, at_once = runner.encode_in_steps([photo])
    assert (len(pauses_between_blocks), len(pauses)) == (3, 5)  # One block has two full heads.
    assert by_head == at_once
