"""These need only torch, Triton, transformers and pytest. `make test-gpu` runs them on a GPU, and
`make test` runs them under Triton's interpreter."""

import os
from functools import partial

import pytest
import torch

from tectum_kernels.gpu import GpuBackend, attention, delta_rule
from tectum_kernels.gpu.flash import installed_flash
from tectum_kernels.gpu.flash_linear import installed_flash_linear
from tests.gpu.comparison import compare

IS_INTERPRETED = os.getenv("TRITON_INTERPRET") == "1"
# The interpreter computes with numpy, which has no bfloat16.
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * (not IS_INTERPRETED)

if IS_INTERPRETED:
    # It runs programs one by one.
    attention._PROGRAMS_WANTED = 8
    delta_rule._BLOCK_V = 128
    DEVICE, LIBRARIES = torch.device("cpu"), [()]
elif torch.cuda.is_available():
    DEVICE, flash = torch.device("cuda", 0), installed_flash(torch.cuda.get_device_capability()[0])
    installed = (flash, installed_flash_linear())
    LIBRARIES = [(), installed] if any(installed) else [()]
else:
    raise pytest.UsageError("torch finds no GPU")


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    """The interpreter takes minutes over attention, so `make test` has its files in float32."""
    for item in items:
        has_attention = item.path.name in ("test_kernels.py", "test_windows.py")
        if IS_INTERPRETED and has_attention and "float16" in item.name:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(params=DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
def dtype(request):
    return request.param


@pytest.fixture(params=LIBRARIES, ids=lambda libraries: "libraries" if libraries else "triton")
def backend(request, dtype):
    torch.manual_seed(0)
    return GpuBackend(dtype, DEVICE, *request.param)


@pytest.fixture
def agree(backend):
    return partial(compare, backend)
