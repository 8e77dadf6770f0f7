import numpy as np
import pytest
import torch

from tectum.encoder.tower_runner import TowerRunner
from tectum.models.layers import vision
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import RegisteredModel
from tectum.protocol.plan import Pixels
from tectum_kernels.cpu import CpuBackend
from tests.support.in_process import InProcess
from tests.support.tiny_units import SHAPES, load_tower, varied_units, write_model


def test_a_large_image_can_be_interrupted_after_each_head_and_keeps_its_bits(tiny, monkeypatch):
    runner = TowerRunner(InProcess(RegisteredModel(Checkpoint(tiny("qwen2_5_vl")))).tower, 64)
    photo = Pixels(np.random.default_rng(0).integers(0, 256, (1, 896, 952, 3), np.uint8))
    *pauses, by_head = runner.encode_in_steps([photo])
    monkeypatch.setattr(vision, "_MOST_PATCHES_AT_ONCE", 10**6)
    *pauses_between_blocks, at_once = runner.encode_in_steps([photo])
    assert (len(pauses_between_blocks), len(pauses)) == (3, 5)  # One block has two full heads.
    assert by_head == at_once


@pytest.mark.parametrize("name", SHAPES)
def test_a_unit_keeps_its_bits_in_any_batch(tmp_path, name):
    model, units = write_model(name, tmp_path), varied_units(name)
    for dtype in (torch.float32, torch.bfloat16):
        runner = TowerRunner(load_tower(model, CpuBackend(dtype)), 128)
        alone = [runner.encode([unit])[0] for unit in units]
        assert len(set(alone)) == len(units)
        assert runner.encode(units) == alone
        assert runner.encode(units[:0:-1]) == alone[:0:-1]
