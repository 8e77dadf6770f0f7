"""The few operations that Tectum's models are made of, behind one interface."""

from tectum_kernels.interface import (
    Activation,
    Backend,
    Int4Weight,
    KvPages,
    LinearWeights,
    PagedBatch,
)

__all__ = ["Activation", "Backend", "Int4Weight", "KvPages", "LinearWeights", "PagedBatch"]
