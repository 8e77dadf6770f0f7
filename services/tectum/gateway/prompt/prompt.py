"""A tokenized prompt: the plan that decode runs, and the pixels behind each of its units."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from tectum.gateway.media.items import UnitOrigin
from tectum.gateway.media.processor import MultiModalProcessor
from tectum.models.planner import UnitShape
from tectum.models.spec import ModelSpec
from tectum.protocol.digest import digest
from tectum.protocol.place import Place
from tectum.protocol.plan import Pixels, Plan, Span, Unit
from tectum.v1.common_pb2 import ModelIdentity


@dataclass(frozen=True, slots=True)
class PlacedUnit:
    start: int  # The index of its first token in the prompt.
    shape: UnitShape
    origin: UnitOrigin


@dataclass(frozen=True, slots=True)
class PromptMedia:
    """A prompt's units, apart from what depends on the weights, and what can decode them."""

    units: Sequence[PlacedUnit]
    processor: MultiModalProcessor
    spec: ModelSpec


@dataclass(frozen=True)
class Prompt:
    plan: Plan
    text_start: str | None = None  # As the client wrote it, if it was a raw prompt.
    media: PromptMedia | None = None
    video_frames: Sequence[int] = ()  # How many frames of each video are used.
    unreadable_video_frames: Sequence[int] = ()  # How many of each were found damaged or lost.
    scaled_media: Sequence[int] = ()  # The items that the server made smaller, by their index.
    animated_images: Sequence[int] = ()  # The items of which only the first frame is used.
    origins: Mapping[bytes, UnitOrigin] = field(default_factory=dict)  # By unit key.

    @property
    def workers_progress_at(self) -> float:
        """When the workers that pixels may wait for last got further."""
        return self.media.processor.cache.pool.progress_at if self.media else 0

    async def pixels(self, key: bytes, place: Place) -> Pixels:
        """For an encoder that does not have this unit in its cache."""
        assert self.media is not None
        return await self.media.processor.cache.pixels(self.origins[key], place)

    def for_weights(self, identity: ModelIdentity) -> Self:
        """The prompt as pods with these weights run it. Units' keys and sizes depend on them."""
        if self.media is None:
            return self
        spans = []
        origins = {}
        for placed in self.media.units:
            unit = unit_for(self.media.spec, identity, placed.shape, placed.origin.pixel_hash)
            spans.append((Span(placed.start, unit), placed.shape))
            origins[unit.key] = placed.origin
        own = self.media.processor.planner.plan(self.plan.token_ids, spans)
        plan = replace(
            self.plan, positions=own.positions, spans=own.spans, cross_spans=own.cross_spans
        )
        return replace(self, plan=plan, origins=origins)


def unit_for(spec: ModelSpec, identity: ModelIdentity, shape: UnitShape, pixel_hash: bytes) -> Unit:
    nbytes = shape.rows * spec.embedding_row_bytes(identity.dtype)
    return Unit(unit_key(identity, pixel_hash), shape.rows, nbytes)


def unit_key(identity: ModelIdentity, pixel_hash: bytes) -> bytes:
    """The name of a unit's embedding, in every cache of the cluster."""
    parts = [identity.config_digest, identity.weights_digest, identity.dtype.encode(), pixel_hash]
    if identity.encoder_quantization:  # Without it, the key is the one that older gateways use.
        parts.append(identity.encoder_quantization.encode())
    return digest(*parts)
