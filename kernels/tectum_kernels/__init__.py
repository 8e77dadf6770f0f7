"""The few operations that Tectum's models are made of, behind one interface."""

from tectum_kernels.interface import Activation, Backend, KvPages, LinearWeights, PagedBatch

__all__ = ["Activation", "Backend", "KvPages", "LinearWeights", "PagedBatch"]
