"""Copies between the host and a GPU, and the pinned memory that they take."""

import pytest
import torch

from tectum.decode.runner.kv_tensors import power_of_two_pieces
from tectum_kernels.gpu import transfers

MIB = 2**20


@pytest.fixture
def gpu(backend):
    if backend.device.type != "cuda":
        pytest.skip("it needs a GPU")
    return backend.transfers


@pytest.mark.parametrize("dtype", [torch.float32])
def test_a_large_tensor_is_uploaded_in_pieces(gpu, monkeypatch):
    monkeypatch.setattr(transfers, "_STAGING_BYTES", 1024)
    tensor = torch.randn(70, 50).T
    assert torch.equal(gpu.upload(tensor).cpu(), tensor)
    assert torch.equal(gpu.upload_aside(tensor).cpu(), tensor)


@pytest.mark.parametrize("dtype", [torch.float32])
def test_swap_space_pins_about_what_it_holds(gpu):
    def pinned_bytes():
        return torch.cuda.host_memory_stats()["allocated_bytes.current"]

    gpu.upload(torch.ones(1))  # There are no statistics until something has been pinned.
    before, block = pinned_bytes(), 7 * MIB // 8
    pieces = [gpu.host_memory((n, block), torch.uint8) for n in power_of_two_pieces(600, block)]
    assert all(piece.is_pinned() for piece in pieces)
    assert pinned_bytes() - before < 1.01 * 600 * block
