import numpy as np
import pytest
import torch

from tectum.encoder.tower_runner import TowerRunner
from tectum.models.layers import vision
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import RegisteredModel
from tectum.protocol.plan import Pixels
from tectum_kernels.cpu import CpuBackend
from tests.support import quantized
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


class RecordingBackend(CpuBackend):
    def __init__(self, dtype):
        super().__init__(dtype)
        self.products = []  # Each one's rows, and whether its weights are int8.

    def _linear(self, out, x, weights, *more, **options):
        self.products.append((len(x), weights.bits == 8))
        super()._linear(out, x, weights, *more, **options)


@pytest.mark.parametrize("name", SHAPES)
def test_a_batch_runs_each_layer_once_and_int8_spares_the_first_and_last(tmp_path, name):
    backend, units = RecordingBackend(torch.bfloat16), varied_units(name)
    runner = TowerRunner(load_tower(write_model(name, tmp_path), backend, int8=True), 10**4)

    def products_of(batch):
        backend.products = []
        (embeddings,) = runner.encode_in_steps(batch)
        assert len(embeddings) == len(batch)
        return backend.products

    alone = [products_of([unit]) for unit in units]
    summed = [(sum(rows for rows, _ in layer), layer[0][1]) for layer in zip(*alone, strict=True)]
    assert products_of(units) == summed
    embedding, *between, projector = [is_int8 for _, is_int8 in summed]
    assert (embedding, projector) == (False, False)
    assert all(between[:4])  # A block has at least four products.


@pytest.mark.parametrize("name", SHAPES)
def test_an_int8_tower_is_close_to_the_plain_one_and_keeps_its_bits_in_any_batch(tmp_path, name):
    model, units = write_model(name, tmp_path), varied_units(name)
    for dtype in (torch.float32, torch.bfloat16):
        plain, tower = (load_tower(model, CpuBackend(dtype), int8) for int8 in (False, True))
        alone = torch.cat([tower.encode([unit])[0] for unit in units])
        assert torch.equal(torch.cat(tower.encode(units)), alone)
        assert torch.equal(torch.cat(tower.encode(units[::-1])[::-1]), alone)
        exact = torch.cat(plain.encode(units)).float()
        assert 0 < (alone - exact).norm() / exact.norm() < 0.05


def test_int8_leaves_a_checkpoints_quantized_layers_as_they_are(
    tiny, tmp_path_factory, monkeypatch
):
    # Attention's rounding would hide whether the layers were left alone.
    monkeypatch.setattr(CpuBackend, "int8_varlen_attention", CpuBackend.varlen_attention)

    def encode(layers, int8):
        folder, schemes = tmp_path_factory.mktemp("fp8"), {layers: quantized.fp8()}
        written, _ = quantized.compressed_tensors(tiny("qwen2_5_vl"), folder, schemes)
        tower = load_tower(RegisteredModel(Checkpoint(written)), CpuBackend(torch.float32), int8)
        return torch.cat(tower.encode(varied_units("qwen2_5_vl")))

    every, some = r".*visual\.blocks\..*(qkv|proj)", r".*visual\.blocks\..*(qkv|gate_proj)"
    assert torch.equal(encode(every, True), encode(every, False))
    rounded, stored = encode(some, True), encode(some, False)
    assert 0 < (rounded - stored).norm() / stored.norm() < 0.05
