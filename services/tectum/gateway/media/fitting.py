"""Fits a request's videos to the context, leaving room for the answer. No frame is decoded yet.

A family that has a budget for video first makes the frames smaller. Only then are frames dropped.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tectum.gateway.media.items import Layout, VideoItem
from tectum.gateway.media.video.sampling import thin_evenly
from tectum.gateway.media.video.stills import thin_changes
from tectum.gateway.media.video.units import video_layout
from tectum.models.planner import Clip
from tectum.protocol.limits import check_prompt_length

_DEFAULT_ANSWER_TOKENS = 512

# The length in tokens of the whole prompt, given the layout of each of its items.
CountPromptTokens = Callable[[Sequence[Layout]], int]


@dataclass(frozen=True, slots=True)
class VideoFit:
    """What is done to each of a request's videos."""

    max_frames: int
    smaller_frames: bool


@dataclass(frozen=True, slots=True)
class UnfittedVideo:
    item: VideoItem  # Sampled as if the context had no limit.
    sampled: Clip  # Before any thinning, but without still frames if they are to be left out.
    may_thin: bool  # False if the request chose the frames, which are then used or refused.
    unreadable_frames: int = 0  # Those that were found while looking for still frames.

    @property
    def frames_to_fit(self) -> int:
        """How many each try at a fit goes through. A clip with no gaps is thinned by arithmetic."""
        return (self.sampled if self.sampled.has_gaps else self.item.clip).count

    def without_file(self) -> "UnfittedVideo":
        """All that fitting needs, which is little enough to send to a worker."""
        return replace(self, item=replace(self.item, media=replace(self.item.media, source=b"")))

    def in_low_detail(self) -> "UnfittedVideo":
        return replace(self, item=replace(self.item, clip=self.item.clip.in_low_detail()))

    def thinned(self, max_frames: int) -> "UnfittedVideo":
        """A `max_frames` of -1 means no limit."""
        item = self.item
        if max_frames == -1 or item.clip.count <= max_frames:
            return self
        if self.sampled.has_gaps:
            clip = thin_changes(self.sampled, max_frames, item.planner.frames_per_unit)
        else:
            clip = thin_evenly(self.sampled, max_frames)
        return replace(self, item=replace(item, clip=replace(clip, size=item.clip.size)))

    def fitted(self, fit: VideoFit) -> VideoItem:
        item = self.thinned(fit.max_frames).item if self.may_thin else self.item
        if fit.smaller_frames:
            kwargs = item.planner.within_video_budget(item.clip, item.media.processor_kwargs)
            item = replace(item, media=replace(item.media, processor_kwargs=kwargs))
        return item


def room_for_answer(max_model_len: int) -> int:
    """The tokens that media leave for an answer whose length is not known."""
    return min(_DEFAULT_ANSWER_TOKENS, max_model_len // 4)


def fit_videos(
    items: Sequence[Layout | UnfittedVideo],
    count_prompt_tokens: CountPromptTokens,
    max_model_len: int,
    max_tokens: int | None,
) -> VideoFit:
    """The fit that loses the least. Refuses a prompt that nothing can make fit.

    `items` has the layout of each image, and each video, in the order of the request.
    """

    def prompt_tokens(max_frames: int, *, smaller_frames: bool = True) -> int:
        fit = VideoFit(max_frames, smaller_frames)
        layouts = [
            video_layout(item.fitted(fit)) if isinstance(item, UnfittedVideo) else item
            for item in items
        ]
        return count_prompt_tokens(layouts)

    context = max_model_len
    room = context - (max_tokens or room_for_answer(context))
    videos = [item.item for item in items if isinstance(item, UnfittedVideo)]
    # Every unit takes a token at least, which bounds the search however long a video is.
    most = max(min(video.clip.count, context * video.planner.frames_per_unit) for video in videos)
    if prompt_tokens(most, smaller_frames=False) <= room:
        return VideoFit(most, smaller_frames=False)
    fitting = max(1, bisect_right(range(1, most + 1), room, key=prompt_tokens))
    check_prompt_length(prompt_tokens(fitting), max_model_len)
    return VideoFit(fitting, smaller_frames=True)
