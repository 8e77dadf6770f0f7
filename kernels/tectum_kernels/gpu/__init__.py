"""The GPU back end: cuBLAS, our Triton kernels, and flash-attn where it is installed."""

from tectum_kernels.gpu.backend import GpuBackend

__all__ = ["GpuBackend"]
