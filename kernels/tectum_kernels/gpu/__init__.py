"""The GPU back end: cuBLAS, our Triton kernels, and flash-attn and its like where installed."""

from tectum_kernels.gpu.backend import GpuBackend

__all__ = ["GpuBackend"]
