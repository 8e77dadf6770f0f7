"""The few operations that Tectum's models are made of, behind one interface."""

from tectum_kernels.experts import Routing
from tectum_kernels.interface import (
    KEY_ALIGNMENT,
    Activation,
    Backend,
    KvPages,
    LinearWeights,
    PagedBatch,
)
from tectum_kernels.lora import NO_ADAPTER, LoraBatch, Loras
from tectum_kernels.quantized import Fp8Weight, Int4Weight, Int8Weight, Weight
from tectum_kernels.recurrent import NO_STATE, DeltaRuleWeights, StateBatch, StatePages
from tectum_kernels.transfers import Transfers

__all__ = [
    "KEY_ALIGNMENT",
    "NO_ADAPTER",
    "NO_STATE",
    "Activation",
    "Backend",
    "DeltaRuleWeights",
    "Fp8Weight",
    "Int4Weight",
    "Int8Weight",
    "KvPages",
    "LinearWeights",
    "LoraBatch",
    "Loras",
    "PagedBatch",
    "Routing",
    "StateBatch",
    "StatePages",
    "Transfers",
    "Weight",
]
