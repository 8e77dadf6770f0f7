"""Leaves out the frames of a video in which nothing has changed.

Whole units are kept or left out. A pair of frames has one time in the prompt, which would be wrong
for both if they lay far apart.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from PIL.Image import Image

from tectum.gateway.media.change import Thumbnail, changed_part, thumbnail
from tectum.gateway.media.images import RequireMemory
from tectum.gateway.media.items import VideoItem
from tectum.gateway.media.video.units import frames_by_unit
from tectum.models.planner import Clip
from tectum.runtime.errors import InvalidRequest

_MAX_COMPARED_FRAMES = 2**17  # Six hours at 6 frames a second.


@dataclass(frozen=True, slots=True)
class ChangedFrames:
    clip: Clip
    # A damaged stretch looks still, so it may never be decoded again and must be counted here.
    unreadable_frames: int


def find_changes(
    item: VideoItem,
    min_change: float,
    require_memory: RequireMemory,
    note_progress: Callable[[], object],
) -> ChangedFrames:
    """The first unit, and each that has a frame that differs from the last frame kept."""
    clip = item.clip
    if clip.count > _MAX_COMPARED_FRAMES:
        raise InvalidRequest(
            f"min_change would compare {clip.count} frames, over the limit of "
            f"{_MAX_COMPARED_FRAMES}; lower `fps`, or choose a part with `start` and `end`"
        )
    ticks: list[int] = []
    unreadable: list[int] = []
    last_kept: Thumbnail | None = None
    last_seen: Image | None = None
    decoded = frames_by_unit(item, require_memory, report_unreadable=unreadable.append)
    for unit, frames in zip(clip.units(item.planner.frames_per_unit), decoded, strict=True):
        if all(frame is last_seen for frame in frames):  # One picture may be on screen for hours.
            continue
        last_seen = frames[-1]
        note_progress()
        thumbnails = [thumbnail(frame) for frame in frames]
        if last_kept is None or max(changed_part(last_kept, t) for t in thumbnails) >= min_change:
            ticks += (clip.ticks[frame] for frame in unit)
            last_kept = thumbnails[-1]
    changed = replace(clip, ticks=tuple(ticks)) if len(ticks) < clip.count else clip
    return ChangedFrames(changed, sum(unreadable))


def thin_changes(clip: Clip, max_frames: int, frames_per_unit: int) -> Clip:
    """At most `max_frames` of a clip whose still frames were left out.

    Taking every so many would lose a short event beside a long one. So each stretch of change keeps
    its first unit, and the other units share the room that is left.
    """
    room = max(1, max_frames // frames_per_unit)
    # A unit is known by its place on the grid.
    units = dict.fromkeys(tick // frames_per_unit for tick in clip.ticks)
    firsts = [unit for unit in units if unit - 1 not in units]
    if len(firsts) > room:
        kept = set(_spread(list(units), room))
    else:
        others = [unit for unit in units if unit - 1 in units]
        kept = {*firsts, *_spread(others, room - len(firsts))}
    ticks = [tick for tick in clip.ticks if tick // frames_per_unit in kept]
    return replace(clip, ticks=tuple(ticks[:max_frames]))


def _spread(places: Sequence[int], most: int) -> list[int]:
    """At most `most` of these rising places. Only one that is close after another is left out."""
    if not (places and most):
        return []

    def at_least_apart(gap: int) -> list[int]:
        kept: list[int] = []
        index = 0
        while index < len(places) and len(kept) <= most:
            kept.append(places[index])
            index = bisect_left(places, places[index] + gap, index)
        return kept

    gaps = range(1, places[-1] - places[0] + 2)
    smallest = bisect_left(gaps, True, key=lambda gap: len(at_least_apart(gap)) <= most)
    return at_least_apart(gaps[smallest])
