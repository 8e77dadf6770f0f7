"""What each family's tower gives a GPU to do. Meta tensors cannot be read, so a wait fails."""

import functools
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tectum.encoder.profile_run import warm_up_batches
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import RegisteredModel
from tectum.protocol.plan import Pixels
from tectum.runtime.settings import Settings
from tectum_kernels.gpu import GpuBackend
from tests.support import quantized
from tests.support.tiny_units import SHAPES, load_tower, varied_units, write_model
from tests.without_gpu.specializations import cold_launches, recorded_launches

META = torch.device("meta")


class Device(TorchDispatchMode):
    """Records torch's operators, and lets a tensor leave the host only by the back end's upload.

    Any other copy is from memory that is not pinned, so it would wait for the device.
    """

    def __init__(self, backend):
        super().__init__()
        self.operators, self.uploads, self.products = Counter(), [], []
        self._is_uploading = False
        backend.transfers.upload = self._upload

    def _upload(self, tensor):
        if tensor.is_cpu:
            self.uploads.append(tensor)
        self._is_uploading = True
        uploaded = tensor.to(META)
        self._is_uploading = False
        return uploaded

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        flat = [x for arg in (*args, result) for x in (arg if isinstance(arg, list) else [arg])]
        devices = {x.device for x in flat if isinstance(x, torch.Tensor) and x.ndim}
        assert len(devices) < 2 or self._is_uploading, operator
        self.operators[operator] += 1
        if operator.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            self.products.append(tuple(args[-1].shape))
        return result


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return functools.cache(lambda name: write_model(name, tmp_path_factory.mktemp(name)))


def encode(model, units):
    backend = GpuBackend(torch.bfloat16, META)
    tower = load_tower(model, backend)
    with recorded_launches() as launches, Device(backend) as device:
        embeddings = tower.encode(units)
    assert [*map(len, embeddings)] == [tower.rows_for(u.rgb.shape[:3], u.layout) for u in units]
    return launches, device


@pytest.mark.parametrize("name", SHAPES)
def test_launches_do_not_grow_with_the_units(model, name):
    units = varied_units(name)
    few_launches, few = encode(model(name), units[:2])
    many_launches, many = encode(model(name), 3 * units)
    assert len(many_launches) == len(few_launches) > 0
    assert len(many.uploads) == len(few.uploads)
    assert many.operators.total() == few.operators.total()


@pytest.mark.parametrize("name", SHAPES)
def test_pixels_go_up_once_as_bytes_and_every_product_is_aligned(model, name):
    units = varied_units(name)
    _, device = encode(model(name), units)
    as_bytes = [tensor.nbytes for tensor in device.uploads if tensor.dtype is torch.uint8]
    assert as_bytes == [sum(unit.rgb.nbytes for unit in units)]
    assert device.products
    assert [shape for shape in device.products if shape[0] % 8 or shape[1] % 8] == []


def workload(name):
    """Each unit alone and batches of many sizes, and single images up to one beyond a batch."""
    units = varied_units(name)
    yield from ([unit] for unit in units)
    yield from ((20 * units)[:count] for count in (2, 3, 7, 16, 50))
    (_, side, _), _ = SHAPES[name][1]
    if name.startswith(("qwen", "glm", "gemma4")):
        for down, across in [(4, 4), (7, 9), (8, 16), (13, 17), (25, 30)]:
            yield [Pixels(np.zeros((1, down * side, across * side, 3), np.uint8))]


def cold_after_warm_up(model, name):
    tower = load_tower(model, GpuBackend(torch.bfloat16, META))
    with recorded_launches() as warm_up:
        for batch in warm_up_batches(model, Settings(), tower, 64):
            tower.encode(batch)
    with recorded_launches() as served:
        for batch in workload(name):
            tower.encode(batch)
    return cold_launches(warm_up, served), {launch.kernel for launch in served}


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "gemma4", "mllama", "llava_next_video"])
def test_after_the_warm_up_nothing_is_compiled(model, name):
    cold, kernels = cold_after_warm_up(model(name), name)
    assert "_attend" in kernels
    assert cold == []


def test_after_the_warm_up_a_quantized_tower_compiles_nothing(tiny, tmp_path):
    layers = r".*visual\.(blocks\..*attn\.(qkv|proj)|merger\.mlp\.\d)"
    folder, _ = quantized.block_fp8(tiny("qwen2_5_vl"), tmp_path, (16, 16), layers)
    cold, kernels = cold_after_warm_up(RegisteredModel(Checkpoint(folder)), "qwen2_5_vl")
    assert {"_quantized_gemm", "_dequantize"} <= kernels
    assert cold == []
