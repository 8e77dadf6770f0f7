"""What a run measured, and the file that it is saved in."""

import itertools
import statistics
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field, ValidationError

from tectum.bench.targets import Sample
from tectum.runtime.errors import StartupError

REPLAY = "replay of "  # And the name of the file: such a run's workload.

_ERROR_CHARACTERS = 300
_ERRORS_KEPT = 5


class Percentiles(BaseModel):
    """In seconds."""

    p50: float
    p90: float
    p99: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Self | None:
        if not values:
            return None
        enough = values if len(values) > 1 else [*values, *values]
        cuts = statistics.quantiles(enough, n=100, method="inclusive")
        return cls(p50=cuts[49], p90=cuts[89], p99=cuts[98])


class Goal(BaseModel):
    """A request counts towards goodput if it meets both, in seconds."""

    first_token: float
    between_tokens: float  # This is compared with the mean of the request's own answer.


class LiveFigures(BaseModel):
    """What the live workload measures beside its questions."""

    window_frames: int
    frames_sent: int
    frames_kept: int
    # For the same frames and question as a new request, which finds nothing in any cache.
    cold_images_first_token: Percentiles | None
    cold_clip_first_token: Percentiles | None  # None too if the model takes no video.


class Level(BaseModel):
    """One concurrency, or one arrival rate."""

    load: float
    answered: int
    failed: int
    errors: dict[str, int]  # How often each of the commonest errors came.
    mean_prompt_tokens: float
    first_token: Percentiles | None  # Time to first token (TTFT).
    between_tokens: Percentiles | None  # Time per output token (TPOT), as each answer's mean.
    between_chunks: Percentiles | None  # Inter-token latency (ITL); a chunk may hold several.
    tokens_per_second: float
    requests_per_second: float
    goodput: float
    live: LiveFigures | None = None

    @classmethod
    def of(cls, load: float, samples: Sequence[Sample], goal: Goal) -> Self:
        answered = [sample for sample in samples if not sample.error]
        seconds = max(s.ended_at for s in samples) - min(s.sent_at for s in samples)
        # An answer made only of special tokens has no text to time.
        starts = [s.chunk_times[0] if s.chunk_times else s.ended_at for s in answered]
        ttfts = [start - s.sent_at for s, start in zip(answered, starts, strict=True)]
        tpots = [
            (s.ended_at - start) / max(1, s.output_tokens - 1)
            for s, start in zip(answered, starts, strict=True)
        ]
        good = sum(
            ttft <= goal.first_token and tpot <= goal.between_tokens
            for ttft, tpot in zip(ttfts, tpots, strict=True)
        )
        errors = Counter(s.error[:_ERROR_CHARACTERS] for s in samples if s.error)
        return cls(
            load=load,
            answered=len(answered),
            failed=errors.total(),
            errors=dict(errors.most_common(_ERRORS_KEPT)),
            mean_prompt_tokens=sum(s.prompt_tokens for s in answered) / max(1, len(answered)),
            first_token=Percentiles.of(ttfts),
            between_tokens=Percentiles.of(tpots),
            between_chunks=Percentiles.of(
                [b - a for s in answered for a, b in itertools.pairwise(s.chunk_times)]
            ),
            tokens_per_second=sum(s.output_tokens for s in answered) / seconds,
            requests_per_second=len(answered) / seconds,
            goodput=good / seconds,
        )


class Run(BaseModel):
    format: Literal[1] = 1
    label: str
    workload: str
    prompt_words: int
    output_tokens: int
    goal: Goal
    swept: Literal["concurrency", "rate"]
    levels: list[Level] = Field(min_length=1)

    @classmethod
    def read(cls, file: Path) -> Self:
        try:
            return cls.model_validate_json(file.read_bytes())
        except OSError as error:
            raise StartupError(f"{error} (--compare)") from None
        except ValidationError as error:
            first = error.errors()[0]
            cause = ": ".join([*map(str, first["loc"]), first["msg"]])
            raise StartupError(f"{file} was not saved by `tectum bench --json`: {cause}") from None
