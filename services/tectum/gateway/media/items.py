"""Plain values that say how to decode an image or a video. None holds pixels, a lock or a cache."""

from array import array
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, cast

from blake3 import blake3

from tectum.gateway.request import Frames, RawImage, Source
from tectum.models.planner import Clip, Planner, UnitShape, VideoPlanner
from tectum.protocol.digest import digest
from tectum.protocol.plan import Pixels

# What replaces an item's placeholder in the prompt: its units, and the family's text around them.
Layout = tuple[str | UnitShape, ...]


@dataclass(frozen=True, slots=True)
class FetchedMedia:
    """An image or a video whose bytes are at hand, with the settings that apply to both kinds."""

    source: Source
    source_hash: bytes
    processor_kwargs: Any  # mm_processor_kwargs, validated as the family's own type.
    cache_salt: bytes
    max_pixels: int

    def cache_key(self, *details: object) -> bytes:
        """The key for a result that depends only on this media and on `details`."""
        settings = repr((self.processor_kwargs, details)).encode()
        return digest(self.source_hash, self.cache_salt, settings)


@dataclass(frozen=True, slots=True)
class ImageItem:
    planner: Planner[Any]
    media: FetchedMedia
    low_detail: bool
    page: int = 0  # Which of a PDF's pages or a TIFF's images it is, from 0.


@dataclass(frozen=True, slots=True)
class FrameCounts:
    """What a video file's packets show of its frames, before any is decoded."""

    total: int = 0
    lost: int = 0  # They have no packet.
    incomplete: int = 0  # Their packets lack a piece.
    lead_in: int = 0  # They precede the first keyframe, in a recording that began between two.


@dataclass(frozen=True, slots=True)
class VideoMetadata:
    duration: Fraction  # In seconds, from the first frame to the end of the last.
    size: tuple[int, int]  # Width and height, as displayed.
    frame_rate: Fraction = Fraction(0)  # Set for a list of frames. A file has timestamps instead.
    pixel_aspect: Fraction | None = None
    has_alpha_track: bool = False
    time_base: Fraction = Fraction(1)  # The seconds in one step of a timestamp.
    first_pts: int = 0
    # The frames that are marked as keyframes: their timestamps, and the numbers of their packets.
    keyframe_pts: "array[int]" = field(default_factory=lambda: array("q"))
    keyframe_packets: "array[int]" = field(default_factory=lambda: array("q"))
    # Whether the timestamps only ever rise from packet to packet though frames may be reordered,
    # as in AVI. They then say when some frame is shown, but not which.
    pts_in_decoding_order: bool = False
    frames: FrameCounts = FrameCounts()

    def without_keyframes(self) -> "VideoMetadata":
        """With this, nothing is skipped."""
        return replace(self, keyframe_pts=array("q"), keyframe_packets=array("q"))


@dataclass(frozen=True, slots=True)
class VideoItem:
    planner: VideoPlanner[Any]
    media: FetchedMedia
    metadata: VideoMetadata
    clip: Clip  # The frames that were sampled from it.


MediaItem = ImageItem | VideoItem


@dataclass(frozen=True, slots=True)
class ItemUnits:
    """What cutting an item into units gave, without the pixels."""

    layout: Layout
    pixel_hashes: tuple[bytes, ...]  # One for each unit, in order.
    unreadable_frames: int = 0  # The frames of a video that were found damaged or lost.
    is_animated: bool = False  # An image whose file has further frames, which are not used.


@dataclass(frozen=True, slots=True)
class UnitOrigin:
    """A unit's place in its item. With it the pixels can be decoded again, so none need be kept."""

    item: MediaItem
    index: int
    pixel_hash: bytes


def unit_shapes(layout: Layout) -> list[UnitShape]:
    return [piece for piece in layout if isinstance(piece, UnitShape)]


def hash_pixels(pixels: Pixels, cache_salt: bytes) -> bytes:
    """The part of a unit's key that does not depend on the weights.

    Gateways of different releases share encoders during an upgrade, so this must not change.
    """
    shape = repr((pixels.rgb.shape, pixels.layout)).encode()
    contents = cast(bytes, pixels.rgb.ravel().data)  # A view, since a photo is 36 MB.
    return digest(cache_salt, shape, contents, using=blake3)


def hash_source(source: Source) -> bytes:
    """A hash of a fetched source, by which a file is recognized without decoding it."""
    match source:
        case Frames(images, fps):
            return digest(b"frames", repr(fps).encode(), *(hash_source(image) for image in images))
        case RawImage(width, height, rgb):
            return digest(b"raw", b"%dx%d" % (width, height), rgb, using=blake3)
        case str():
            return digest(b"url", source.encode(errors="replace"), using=blake3)
    return digest(b"file", source, using=blake3)
