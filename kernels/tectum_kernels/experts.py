"""What the kernels of a mixture of experts are given."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, slots=True)
class Routing:
    """Each row's experts, likeliest first: vLLM's topk_ids and topk_weights."""

    expert_ids: Tensor  # int32 [rows, top k]
    weights: Tensor  # float32 [rows, top k]
