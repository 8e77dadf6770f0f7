"""Choosing a whole step's tokens on the device, so that no row of logits has to leave it.

It follows the rules of `sampler.py`, and draws with the same numbers.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tectum.decode.engine.step import Chunk
from tectum.decode.sampling.host import uniform
from tectum.decode.sampling.logits_processors import History, shape
from tectum.protocol.sampling import Sampling, Token
from tectum_kernels import Transfers

_COLDEST, _HOTTEST = 1e-30, 1e30  # Within these, a float32 quotient is never NaN.


def is_one_draw(chunk: Chunk) -> bool:
    """Beams, and a prompt that forks into choices, need the whole row."""
    sampling = chunk.request.sampling
    return not sampling.use_beam_search and (
        sampling.n == 1 or bool(chunk.sequence.output_token_ids)
    )


@dataclass(frozen=True, slots=True)
class Drawn:
    """The engine's `Scores`, for a row that has been shaped and drawn from already."""

    token: Token
    peak: float

    def shaped(self, *_: object) -> Self:
        return self

    def draw(self, sampling: Sampling, choice: int, position: int) -> Token:
        if not math.isfinite(self.peak):
            raise FloatingPointError(f"the model produced a logit of {self.peak}")
        return self.token

    def best(self, sampling: Sampling, count: int) -> list[Token]:
        raise TypeError("beams are scored on the host")


def draw(
    logits: Tensor, chunks: list[Chunk], transfers: Transfers
) -> tuple[Tensor, Callable[[], list[Drawn]]]:
    """The token ids on the device, and a function that waits for the host's copy."""
    samplings, values = [chunk.request.sampling for chunk in chunks], logits
    if any(sampling.needs_logits_processors for sampling in samplings):
        rows = [
            History(
                c.request.sampling,
                c.request.plan.token_ids,
                c.sequence.output_token_ids,
                c.sequence.matcher,
            )
            for c in chunks
        ]
        values = shape(logits, rows, transfers.upload)
    peaks, token_ids = values.max(1)
    if warm := [row for row, sampling in enumerate(samplings) if sampling.temperature]:
        index = transfers.upload(torch.tensor(warm))
        token_ids[index] = _sample(
            values[index] - peaks[index, None], [chunks[row] for row in warm], transfers
        )

    columns = [token_ids[:, None], peaks[:, None]]
    counts = [sampling.top_logprobs for sampling in samplings]
    if any(count is not None for count in counts):
        logprobs = logits.log_softmax(1)
        top = logprobs.topk(min(logits.shape[1], max(count or 0 for count in counts)))
        columns += [
            logprobs.gather(1, token_ids[:, None]),
            torch.stack([top.indices.float(), top.values], 2).flatten(1),
        ]
    wait = transfers.download(torch.cat([column.float() for column in columns], 1))
    return token_ids, lambda: [*map(_drawn, wait().tolist(), counts)]


def _sample(shifted: Tensor, chunks: list[Chunk], transfers: Transfers) -> Tensor:
    """The likeliest token of each row of `shifted` is at 0."""
    samplings, width = [chunk.request.sampling for chunk in chunks], shifted.shape[1]
    settings = [
        (
            min(_HOTTEST, max(_COLDEST, s.temperature)),
            s.min_p,
            min(s.top_k or width, width),
            s.top_p,
            uniform(s.seed, chunk.sequence.choice, chunk.end),
        )
        for s, chunk in zip(samplings, chunks, strict=True)
    ]
    temperature, min_p, top_k, top_p, point = transfers.upload(
        torch.tensor(settings, dtype=torch.float64).T[..., None].contiguous()
    )
    weights = (shifted / temperature.float()).exp()
    weights *= weights >= min_p.float()
    if any(s.top_k or s.top_p < 1 for s in samplings):
        descending, order = shifted.sort(1, descending=True)
        kept = descending >= descending.gather(1, top_k.long() - 1)
        mass = (weights.gather(1, order) * kept).cumsum(1, dtype=torch.float64)
        last = torch.searchsorted(mass, top_p * mass[:, -1:]).minimum(top_k.long() - 1)
        weights *= shifted >= descending.gather(1, last)
    bounds = weights.cumsum(1, dtype=torch.float64)
    # A row with a NaN fails later, but its token must still be safe to look up.
    return torch.searchsorted(bounds, point * bounds[:, -1:], right=True).clamp(max=width - 1)[:, 0]


def _drawn(row: list[float], alternatives: int | None) -> Drawn:
    if alternatives is None:
        return Drawn(Token(int(row[0])), row[1])
    top = [*zip(map(int, row[3::2]), row[4::2], strict=True)][:alternatives]
    return Drawn(
        Token(int(row[0]), row[2], tuple(sorted(top, key=lambda pair: (-pair[1], pair[0])))), row[1]
    )
