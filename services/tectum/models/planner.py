"""The gateway's half of a family: how media become units, prompt text and positions. No torch."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image
from pydantic import BaseModel

from tectum.protocol.plan import Pixels, Plan, Span, consecutive_positions


class MediaKind(enum.StrEnum):
    IMAGE = "image"
    VIDEO = "video"


@dataclass(frozen=True)
class FrameSampling:
    fps: float
    max_frames: int


@dataclass(frozen=True)
class Clip:
    """Sampled frames, decoded as they are asked for."""

    times: Sequence[float]
    duration: float
    frames: Iterator[Image]


@dataclass(frozen=True)
class UnitShape:
    """A unit's tokens as a grid, and its time in a clip: what M-RoPE makes positions from."""

    height: int
    width: int
    seconds: float | None = None

    @property
    def rows(self) -> int:
        return self.height * self.width


@dataclass(frozen=True)
class Cut:
    pixels: Pixels
    shape: UnitShape


# What replaces an item's placeholder: the family's own text, control tokens included, and units.
Piece = str | Cut
Options = TypeVar("Options", bound=BaseModel)


class Planner(ABC, Generic[Options]):
    # For each kind that the model takes, what the chat template writes where an item goes.
    placeholders: Mapping[MediaKind, str]
    # The token that a unit's rows are spelled with.
    unit_token: str
    # The fields are the family's mm_processor_kwargs.
    default_options: Options

    def template_part(self, kind: MediaKind) -> dict[str, Any]:
        """How an item is shown to the chat template."""
        return {"type": kind.value}

    @abstractmethod
    def cut_image(self, image: Image, options: Options) -> Iterator[Piece]: ...

    @abstractmethod
    def frame_sampling(self, options: Options) -> FrameSampling: ...

    @abstractmethod
    def cut_video(self, clip: Clip, options: Options) -> Iterator[Piece]: ...

    def plan(self, token_ids: NDArray[np.int32], units: Sequence[tuple[Span, UnitShape]]) -> Plan:
        """Override this for M-RoPE positions, or to make the units `cross_units`."""
        spans = tuple(span for span, _ in units)
        return Plan(token_ids, consecutive_positions(len(token_ids)), spans)
