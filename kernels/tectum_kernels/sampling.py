"""What a back end's sampler is given, and the plain form of it, which is the oracle."""

from typing import NamedTuple

import torch
from torch import Tensor

# A row of `token_counts` has, for each token, the sum of these: once if the prompt has the token,
# and for each time that the answer has it.
IN_PROMPT, IN_OUTPUT = 1, 2


class SamplingRow(NamedTuple):
    """The columns of the float64 tensor that says how to sample each row of logits."""

    # From 1e-30 to 1e30, so that dividing by it never gives NaN. Greedy is the least, at point 0.
    temperature: float
    top_k: float  # 0 keeps every token.
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    counts_row: float  # Its row of `token_counts`, or -1 if it has no penalties.
    point: float  # In [0, 1): the token is the one at which the cumulative probability passes it.


def sample(logits: Tensor, settings: Tensor, token_counts: Tensor) -> tuple[Tensor, Tensor]:
    temperature, top_k, top_p, min_p, *penalties, counts_row, point = settings.T[..., None]
    repetition, presence, frequency = penalties
    vocab_size = logits.shape[1]
    counts_rows, has_penalties = counts_row[:, 0].long(), counts_row >= 0
    counts = token_counts[counts_rows] * has_penalties
    factors = torch.where(logits > 0, 1 / repetition.float(), repetition.float())
    logits = torch.where(counts > 0, logits * factors, logits)
    in_output = counts // IN_OUTPUT
    logits = logits - ((presence + frequency * in_output) * (in_output > 0)).float()

    max_logits = logits.amax(1, keepdim=True)
    weights = ((logits - max_logits) / temperature.float()).exp()
    weights *= weights >= min_p.float()
    descending, order = logits.sort(1, descending=True)
    kth = torch.where(top_k > 0, top_k, vocab_size).clamp(max=vocab_size).long() - 1
    in_top_k = descending >= descending.gather(1, kth)
    mass = (weights.gather(1, order) * in_top_k).cumsum(1, dtype=torch.float64)
    last_kept = torch.searchsorted(mass, top_p * mass[:, -1:]).minimum(kth)
    weights *= logits >= descending.gather(1, last_kept)
    cdf = weights.cumsum(1, dtype=torch.float64)
    token_ids = torch.searchsorted(cdf, point * cdf[:, -1:], right=True)[:, 0]
    token_ids = token_ids.clamp(max=vocab_size - 1)
    added = IN_OUTPUT * has_penalties[:, 0].int()
    token_counts.index_put_((counts_rows, token_ids), added, accumulate=True)
    return token_ids, max_logits[:, 0]
