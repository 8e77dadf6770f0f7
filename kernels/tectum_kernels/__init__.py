"""The few operations that Tectum's models are made of, behind one interface."""

from tectum_kernels.interface import Activation, Backend, KvPages, LinearWeights, PagedBatch
from tectum_kernels.quantized import Int4Weight, Int8Weight, Weight
from tectum_kernels.transfers import Transfers

__all__ = [
    "Activation",
    "Backend",
    "Int4Weight",
    "Int8Weight",
    "KvPages",
    "LinearWeights",
    "PagedBatch",
    "Transfers",
    "Weight",
]
