"""These need only torch, Triton, transformers and pytest. `make test-gpu` runs them on a GPU, and
`make test` runs them under Triton's interpreter."""

import os

import pytest
import torch

from tectum_kernels.gpu import GpuBackend, attention
from tectum_kernels.gpu.flash import installed_flash

IS_INTERPRETED = os.getenv("TRITON_INTERPRET") == "1"
# The interpreter computes with numpy, which has no bfloat16.
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * (not IS_INTERPRETED)

if IS_INTERPRETED:
    attention._PROGRAMS_WANTED = 8  # It runs programs one by one.
    DEVICE, FLASHES = torch.device("cpu"), [None]
elif torch.cuda.is_available():
    DEVICE, flash = torch.device("cuda", 0), installed_flash(torch.cuda.get_device_capability()[0])
    FLASHES = [None, *[flash] * bool(flash)]
else:
    raise pytest.UsageError("torch finds no GPU")


@pytest.fixture(params=DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
def dtype(request):
    return request.param


@pytest.fixture(params=FLASHES, ids=lambda flash: flash.name if flash else "triton")
def backend(request, dtype):
    torch.manual_seed(0)
    return GpuBackend(dtype, DEVICE, request.param)
