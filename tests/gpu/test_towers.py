"""Each family's tower on a batch of different units, against the reference in float32."""

import functools

import pytest
import torch

from tectum.models.layers.mlp import GATED_NAMES
from tectum.models.layers.padding import tower_mlp
from tectum.models.loading.loader import Loader
from tectum.models.quantization.fp8 import Fp8
from tectum_kernels import Activation
from tectum_kernels.reference import ReferenceBackend
from tests.support.tiny_units import SHAPES, load_tower, varied_units, write_model

# The interpreter is slow, so it takes only the family with a path of its own for GPUs.
INTERPRETED = {("qwen3_vl", torch.float32)}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return functools.cache(lambda name: write_model(name, tmp_path_factory.mktemp(name)))


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("name", SHAPES)
def test_a_batch_matches_and_never_waits_for_the_device(backend, model, name):
    on_gpu = backend.device.type == "cuda"
    if not on_gpu and (name, backend.dtype) not in INTERPRETED:
        pytest.skip("it needs a GPU")
    units = varied_units(name)[: None if on_gpu else 2]
    tower = load_tower(model(name), backend)
    ours = tower.encode(units)
    if on_gpu:
        torch.cuda.set_sync_debug_mode("error")
        try:
            ours = tower.encode(units[::-1])[::-1]
        finally:
            torch.cuda.set_sync_debug_mode("default")
    exact, rounded = (
        torch.cat(load_tower(model(name), ReferenceBackend(dtype)).encode(units)).float()
        for dtype in (torch.float32, backend.dtype)
    )
    ours = torch.cat(ours).float().cpu()
    if backend.dtype is torch.float32:
        torch.testing.assert_close(ours, exact, rtol=1e-3, atol=1e-3)
    else:  # The reference rounds each layer's result once. A GPU also rounds each product.
        assert (ours - exact).norm() < 3 * (rounded - exact).norm()


@pytest.mark.parametrize("quantized", [(), GATED_NAMES, GATED_NAMES[1:2]], ids=len)
@pytest.mark.parametrize("rows", [1, 5])
def test_a_padded_mlp_gives_what_the_plain_one_does(agree, dtype, quantized, rows):
    tensors = {}
    for name, shape in zip(GATED_NAMES, [(70, 48), (70, 48), (48, 70)], strict=True):
        tensors[f"mlp.{name}.weight"] = weight = torch.randn(shape) / 10
        tensors[f"mlp.{name}.bias"] = torch.randn(len(weight)) / 4
        if name in quantized:
            tensors[f"mlp.{name}.weight"] = (64 * weight).to(torch.float8_e4m3fn)
            tensors[f"mlp.{name}.weight_scale"] = torch.rand(len(weight), 1) / 64
    x = torch.randn(rows, 48).to(dtype)

    def compute(side, put):
        loader = Loader(tensors, side, Fp8({}))
        return tower_mlp(loader, "mlp", GATED_NAMES, (48, 70, 48), Activation.GATED_SILU)(put(x))

    agree(compute)
