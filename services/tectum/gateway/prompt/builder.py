"""From a rendered request to a `Prompt`: its media become units, and those become tokens."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from tectum.gateway.context import RequestContext
from tectum.gateway.media.fitting import UnfittedVideo, VideoFit
from tectum.gateway.media.items import ItemUnits, Layout, VideoItem, unit_shapes
from tectum.gateway.media.processor import MultiModalProcessor, ProcessedItem
from tectum.gateway.prompt.branch_points import branch_points
from tectum.gateway.prompt.expansion import PlaceholderExpander
from tectum.gateway.prompt.placeholders import SplitPrompt
from tectum.gateway.prompt.prompt import PlacedUnit, Prompt, PromptMedia, unit_for
from tectum.gateway.prompt.renderer import SHORT_TEXT_BYTES, RenderedRequest
from tectum.gateway.prompt.text_workers import TextWork, TextWorkers
from tectum.models.planner import UnitShape
from tectum.protocol.place import Place
from tectum.protocol.plan import Pixels, Plan, Unit, consecutive_positions
from tectum.v1.common_pb2 import ModelIdentity

T = TypeVar("T")
# Told each unit of a video whose frames were not seen lately, and how to get its pixels.
OnNewUnit = Callable[[Unit, Callable[[], Awaitable[Pixels]]], None]

_TEXT_BYTES_PER_UNIT = 64  # About what a family writes around each tile or frame.


@dataclass(frozen=True)
class PromptDraft:
    """A prompt whose new videos are not yet decoded. It is final, but for the keys of their units.

    So it can be checked against every limit before any work is spent on them.
    """

    prompt: Prompt
    identity: ModelIdentity
    items: Sequence[ProcessedItem] = ()
    item_indices: Sequence[int] = ()  # The item that goes in each placeholder.

    @property
    def has_new_video(self) -> bool:
        return not all(item.is_cut for item in self.items)


class PromptBuilder:
    def __init__(self, text: TextWorkers, processor: MultiModalProcessor | None) -> None:
        """A model that takes only text has no processor."""
        self._text = text
        self._processor = processor
        self._spec = text.renderer.spec

    async def draft(
        self,
        request: RenderedRequest,
        identity: ModelIdentity,
        context: RequestContext,
        *,
        max_model_len: int,
        max_unit_rows: int | None = None,
    ) -> PromptDraft:
        """For pods that have these weights and these limits."""
        split = request.content
        if not isinstance(split, SplitPrompt):
            return PromptDraft(self._text_prompt(request, split), identity)
        assert self._processor is not None
        expander = PlaceholderExpander(self._processor.planner, split, request.item_indices)

        async def run(work: TextWork[T], units: int) -> T:
            nbytes = split.length + _TEXT_BYTES_PER_UNIT * units
            is_short = nbytes <= SHORT_TEXT_BYTES
            return await self._text.run(work, context.place, nbytes=nbytes, is_short=is_short)

        async def fit_videos(items: Sequence[Layout | UnfittedVideo]) -> VideoFit:
            units = sum(i.frames_to_fit if isinstance(i, UnfittedVideo) else len(i) for i in items)
            max_tokens = request.options.max_tokens
            return await run(partial(expander.fit, items, max_model_len, max_tokens), units)

        items = await self._processor.process(
            request.media,
            request.options,
            context,
            max_model_len=max_model_len,
            max_unit_rows=max_unit_rows,
            fit_videos=fit_videos,
        )
        layouts = [item.layout for item in items]
        units = sum(len(unit_shapes(layout)) for layout in layouts)
        token_ids, starts = await run(partial(expander.expand, layouts), units)
        in_prompt_order = [items[index] for index in request.item_indices]
        placed = [*_placed(in_prompt_order, starts)]
        units_so_far = accumulate(len(unit_shapes(item.layout)) for item in in_prompt_order)
        last_units = [placed[count - 1] for count in units_so_far]
        tokens_for = self._processor.planner.tokens_for
        item_ends = [unit.start + tokens_for(unit.shape) for unit in last_units]
        prompt = replace(
            self._text_prompt(request, token_ids, item_ends),
            media=PromptMedia(placed, self._processor, self._spec),
            video_frames=[item.clip.count for item, _ in _videos(items)],
            unreadable_video_frames=[cut.unreadable_frames for _, cut in _videos(items)],
            scaled_media=[index for index, item in enumerate(items) if item.was_scaled],
            animated_images=[index for index, item in enumerate(items) if item.is_animated],
        )
        prompt = await asyncio.to_thread(prompt.for_weights, identity)
        return PromptDraft(prompt, identity, items, request.item_indices)

    async def finish(
        self, draft: PromptDraft, place: Place, on_new_unit: OnNewUnit | None = None
    ) -> Prompt:
        """Decodes the draft's new videos. `on_new_unit` hears of their units as they are cut."""
        if not draft.has_new_video:
            return draft.prompt
        media = draft.prompt.media
        assert media is not None

        def on_new(shape: UnitShape, pixel_hash: bytes) -> None:
            if on_new_unit:
                unit = unit_for(self._spec, draft.identity, shape, pixel_hash)
                on_new_unit(unit, partial(media.processor.cache.stored_pixels, pixel_hash))

        items = await media.processor.cut_videos(draft.items, place, on_new)
        in_prompt_order = [items[index] for index in draft.item_indices]
        placed = [*_placed(in_prompt_order, [unit.start for unit in media.units])]
        prompt = replace(
            draft.prompt,
            media=replace(media, units=placed),
            unreadable_video_frames=[cut.unreadable_frames for _, cut in _videos(items)],
        )
        return await asyncio.to_thread(prompt.for_weights, draft.identity)

    def _text_prompt(
        self, request: RenderedRequest, token_ids: NDArray[np.int32], item_ends: Sequence[int] = ()
    ) -> Prompt:
        """A prompt whose plan has no units yet, and so has consecutive positions."""
        axes = self._spec.decoder.position_axes
        positions = consecutive_positions(len(token_ids)).repeat(axes, axis=0)
        plan = Plan(token_ids, positions, cache_salt=request.options.cache_salt.encode())
        if self._spec.decoder.recurrent or self._spec.decoder.sliding_window:
            # A raw prompt comes back with its answer, and so does a chat that has called a tool.
            may_continue = not request.is_chat or bool(request.tool_use.tools)
            end_of_turn_ids = self._text.renderer.tokenizer.stop_token_ids
            points = branch_points(
                token_ids,
                item_ends,
                end_of_turn_ids,
                turns_after_user=request.turns_after_user,
                answer_may_continue=may_continue,
            )
            plan = replace(plan, branch_points=points)
        return Prompt(plan, text_start=request.text_start)


def _videos(items: Sequence[ProcessedItem]) -> list[tuple[VideoItem, ItemUnits]]:
    contents = (content for item in items for content in item.contents)
    return [(item, cut) for item, cut in contents if isinstance(item, VideoItem)]


def _placed(items: Sequence[ProcessedItem], starts: Sequence[int]) -> Iterator[PlacedUnit]:
    unplaced = iter(starts)
    for processed in items:
        for shape, origin in zip(unit_shapes(processed.layout), processed.origins(), strict=True):
            yield PlacedUnit(next(unplaced), shape, origin)
