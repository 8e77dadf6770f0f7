"""Thins a request's videos until the prompt leaves room for its answer. No frame is decoded yet."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from tectum.gateway.media.items import Layout, VideoItem
from tectum.gateway.media.video.sampling import sample_frames
from tectum.gateway.media.video.units import video_layout
from tectum.protocol.limits import check_prompt_length

# The tokens left for an answer that has no max_tokens, but never over a quarter of the context.
_DEFAULT_ANSWER_TOKENS = 512

# The length in tokens of the whole prompt, given the layout of each of its items.
CountPromptTokens = Callable[[Sequence[Layout]], int]


@dataclass(frozen=True, slots=True)
class UnfittedVideo:
    item: VideoItem  # Sampled as if the context had no limit.
    rate: Fraction  # Frames a second, before any thinning.
    may_thin: bool  # False if the request chose the frames, which are then used or refused.

    def without_file(self) -> "UnfittedVideo":
        """All that fitting needs, which is little enough to send to a worker."""
        return replace(self, item=replace(self.item, media=replace(self.item.media, source=b"")))

    def thinned_to(self, max_frames: int) -> VideoItem:
        if not self.may_thin or self.item.clip.count <= max_frames:
            return self.item
        return replace(self.item, clip=sample_frames(self.item.metadata, self.rate, max_frames))


def max_frames_that_fit(
    items: Sequence[Layout | UnfittedVideo],
    count_prompt_tokens: CountPromptTokens,
    max_model_len: int,
    max_tokens: int | None,
) -> int:
    """The most frames that each video may have. Refuses a prompt that no thinning can make fit.

    `items` has the layout of each image, and each video, in the order of the request.
    """

    def prompt_tokens(max_frames: int) -> int:
        layouts = [
            video_layout(item.thinned_to(max_frames)) if isinstance(item, UnfittedVideo) else item
            for item in items
        ]
        return count_prompt_tokens(layouts)

    context = max_model_len
    room = context - (max_tokens or min(_DEFAULT_ANSWER_TOKENS, context // 4))
    videos = [item.item for item in items if isinstance(item, UnfittedVideo)]
    # Every unit takes a token at least, which bounds the search however long a video is.
    most = max(min(video.clip.count, context * video.planner.frames_per_unit) for video in videos)
    if prompt_tokens(most) <= room:
        return most
    fitting = max(1, bisect_right(range(1, most), room, key=prompt_tokens))
    check_prompt_length(prompt_tokens(fitting), max_model_len)
    return fitting
