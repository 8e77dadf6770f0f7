import pytest
import torch

from tectum_kernels import cpu
from tectum_kernels.reference import ReferenceBackend
from tests.support import cpu_builds


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def dtype(request):
    return request.param


@pytest.fixture(params=cpu_builds.runnable())
def backend(request, dtype):
    torch.manual_seed(0)
    cpu.set_thread_count(3)
    return cpu.CpuBackend(dtype, request.param)


@pytest.fixture
def reference(dtype):
    return ReferenceBackend(dtype)


@pytest.fixture
def assert_close(dtype):
    """Both sides round once, so they may differ by about one step of the dtype."""
    tolerance = 2e-5 if dtype is torch.float32 else 2**-7
    return lambda ours, theirs: torch.testing.assert_close(
        ours, theirs, rtol=tolerance, atol=tolerance
    )
