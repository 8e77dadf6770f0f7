"""Chooses the device, the dtype and the kernels."""

import logging
import os

import torch

from tectum.models.layers.ranks import Ranks
from tectum.runtime.errors import StartupError
from tectum.runtime.host import keep_freed_memory, usable_cores
from tectum.runtime.settings import Settings
from tectum_kernels import Backend
from tectum_kernels.reference import ReferenceBackend

logger = logging.getLogger(__name__)

_DTYPES = {
    "float32": torch.float32,
    "float": torch.float32,
    "float16": torch.float16,
    "half": torch.float16,
}
_OLDEST_GPU = (8, 0)
_GPU_KERNELS = ("gpu", "triton")
_WITHOUT_INT8_DOT_PRODUCT = ("avx2", "avx512", "neon", "portable", "reference")


def choose_backend(settings: Settings, ranks: Ranks) -> Backend:
    dtype = _DTYPES.get(settings.dtype, torch.bfloat16)
    device = _device(settings, ranks)
    threads = settings.threads or max(1, usable_cores() // ranks.count)
    # With our own kernels torch only moves data, and its idle threads would spin on the cores
    # that ours need.
    torch.set_num_threads(threads if settings.kernels == "reference" else 1)
    if device.type == "cuda" or settings.kernels in _GPU_KERNELS:
        backend = _gpu_backend(settings, dtype, device)
    else:
        backend = _cpu_backend(settings, dtype, threads)
    keep_freed_memory()
    logger.info(
        "back end: %s, %s, %d threads",
        backend.name,
        str(backend.dtype).removeprefix("torch."),
        threads,
    )
    return backend


def lacks_int8_dot_product(settings: Settings) -> bool:
    """Whether the CPU kernels that these settings choose must widen 8-bit values to multiply."""
    if settings.kernels != "auto":
        return settings.kernels in _WITHOUT_INT8_DOT_PRODUCT
    from tectum_kernels import cpu

    return cpu.instruction_sets()[0] in _WITHOUT_INT8_DOT_PRODUCT


def _device(settings: Settings, ranks: Ranks) -> torch.device:
    for_gpu = settings.kernels in ("auto", *_GPU_KERNELS)
    if settings.device == "cuda" and not for_gpu:
        raise StartupError(f"--kernels {settings.kernels} runs on a CPU, but --device is cuda")
    if (
        settings.device == "cpu"
        or not for_gpu
        or (settings.device == "auto" and not torch.cuda.is_available())
    ):
        return torch.device("cpu")
    found = torch.cuda.device_count()
    if found < ranks.count:
        raise StartupError(
            f"torch finds {found} GPUs, and needs {ranks.count} (--device, --tensor-parallel-size)"
        )
    capability = torch.cuda.get_device_capability(ranks.rank)
    if capability < _OLDEST_GPU:
        raise StartupError(
            f"the GPU's compute capability is {capability}, under {_OLDEST_GPU}: use --device cpu"
        )
    torch.cuda.set_device(ranks.rank)
    return torch.device("cuda", ranks.rank)


def _gpu_backend(settings: Settings, dtype: torch.dtype, device: torch.device) -> Backend:
    if device.type == "cpu" and os.getenv("TRITON_INTERPRET") != "1":
        raise StartupError(f"--kernels {settings.kernels} needs a GPU, or TRITON_INTERPRET=1")
    from tectum_kernels.gpu import GpuBackend  # Triton is not installed everywhere.
    from tectum_kernels.gpu.flash import installed_flash
    from tectum_kernels.gpu.flash_linear import installed_flash_linear

    if device.type == "cpu" or settings.kernels == "triton":
        return GpuBackend(dtype, device)
    flash = installed_flash(torch.cuda.get_device_capability(device)[0])
    return GpuBackend(dtype, device, flash, installed_flash_linear())


def _cpu_backend(settings: Settings, dtype: torch.dtype, threads: int) -> Backend:
    if dtype is torch.float16:
        logger.warning(
            "the CPU kernels have no float16, so --dtype %s runs as bfloat16", settings.dtype
        )
        dtype = torch.bfloat16
    if settings.kernels == "reference":
        return ReferenceBackend(dtype)
    from tectum_kernels import cpu

    cpu.set_thread_count(threads)
    try:
        return cpu.CpuBackend(dtype, None if settings.kernels == "auto" else settings.kernels)
    except ValueError as error:
        raise StartupError(f"{error} (--kernels)") from None
