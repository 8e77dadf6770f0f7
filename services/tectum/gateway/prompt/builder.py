"""From a request's prompt to a plan. Everything that can be refused is refused here."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from tectum.gateway.media.fitting import MediaCutter
from tectum.gateway.media.library import Item, Layout
from tectum.gateway.media.sources import CountBytes, SourceFetcher
from tectum.gateway.prompt import placeholders
from tectum.gateway.prompt.chat_template import ChatTemplate
from tectum.gateway.prompt.placeholders import Skeleton
from tectum.gateway.prompt.tokenizer import ChatTokenizer
from tectum.gateway.request import Conversation, GenerationRequest, RawPrompt
from tectum.models.planner import MediaKind, UnitShape
from tectum.models.registry import Model
from tectum.protocol.digest import digest
from tectum.protocol.limits import DecodeLimits
from tectum.protocol.plan import Pixels, Plan, Span, Unit, consecutive_positions
from tectum.runtime.errors import InvalidRequest, StartupError
from tectum.runtime.settings import Settings
from tectum.v1.common_pb2 import ModelIdentity


@dataclass(frozen=True)
class Prompt:
    plan: Plan
    # For each unit key, how to get the pixels if an encoder asks for them.
    pixels: Mapping[bytes, Callable[[], Awaitable[Pixels]]] = field(default_factory=dict)
    video_frames: Sequence[int] = ()  # How many frames of each video are used.
    text: str | None = None  # As the client wrote it, if it was a raw prompt.
    assemble: Callable[[ModelIdentity], "Prompt"] | None = None  # From media that are already cut.

    def for_weights(self, identity: ModelIdentity) -> "Prompt":
        """The same prompt for other pods: its units' keys and sizes depend on the weights."""
        if not self.assemble:
            return self
        other = self.assemble(identity)
        plan = replace(other.plan, cache_salt=self.plan.cache_salt, adapter=self.plan.adapter)
        return replace(self, plan=plan, pixels=other.pixels)


class PromptBuilder:
    def __init__(self, model: Model, settings: Settings) -> None:
        self.spec = model.spec
        planner = model.load_planner() if model.family.takes_media else None
        self._cutter = MediaCutter(planner, settings) if planner else None
        self._placeholders = planner.placeholders if planner else {}
        self.tokenizer = ChatTokenizer(model.checkpoint, self._placeholders)
        media_part = planner.template_part if planner else lambda kind: {}
        self.template = ChatTemplate(
            model.checkpoint, settings.chat_template, self.tokenizer, media_part
        )
        for token in planner.unit_tokens.values() if planner else ():
            if not self.tokenizer.is_control(token):
                raise StartupError(f"the tokenizer has no token {token}, which the model needs")

    def check(self, request: GenerationRequest) -> None:
        """Refuse the media that can be refused without looking at them."""
        if self._cutter:
            self._cutter.check(request)
        elif parts := request.prompt.media:
            raise InvalidRequest(
                f"this model takes only text, and the request holds a {parts[0].kind} part"
            )

    async def prompt(
        self,
        request: GenerationRequest,
        limits: DecodeLimits,
        identity: ModelIdentity,
        fetcher: SourceFetcher,
        count_bytes: CountBytes,
    ) -> Prompt:
        parts, cutter = request.prompt.media, self._cutter
        self.check(request)
        skeleton = await asyncio.to_thread(self._skeleton, request.prompt, limits)
        is_chat = isinstance(request.prompt, Conversation)
        order = skeleton.match(parts, "the chat template's prompt" if is_chat else "the prompt")
        if cutter and parts:
            assembly = _Assembly(cutter, skeleton, order, self.tokenizer)
            fetch = partial(fetcher.fetch, count_bytes=count_bytes)
            items, frames = await cutter.cut(request, limits, fetch, assembly.length)

            def assemble(weights: ModelIdentity) -> Prompt:
                return assembly.prompt(items, weights, self.spec.embedding_row_bytes(weights.dtype))

            prompt = await asyncio.to_thread(assemble, identity)
            prompt = replace(prompt, video_frames=frames, assemble=assemble)
        else:
            token_ids = np.array(await asyncio.to_thread(skeleton.fill, ()), dtype=np.int32)
            positions = consecutive_positions(len(token_ids))
            prompt = Prompt(Plan(token_ids, positions.repeat(self.spec.decoder.position_axes, 0)))
        self.check_token_ids(prompt.plan.token_ids.tolist(), self.spec.decoder.input_vocab_size)
        salt = request.options.cache_salt.encode()
        raw = request.prompt.content if isinstance(request.prompt, RawPrompt) else None
        text = raw if isinstance(raw, str) else None
        return replace(prompt, plan=replace(prompt.plan, cache_salt=salt), text=text)

    @staticmethod
    def check_token_ids(token_ids: Sequence[int], size: int, where: str = "the prompt") -> None:
        for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token_id < size:
                raise InvalidRequest(
                    f"token id {token_id} in {where} is outside the vocabulary of {size}"
                )

    def _skeleton(self, prompt: Conversation | RawPrompt, limits: DecodeLimits) -> Skeleton:
        def check_length(characters: int) -> None:
            """Refuse a huge text without spending minutes to count its tokens."""
            limits.check_prompt(characters // self.tokenizer.longest_token, counted_all=False)

        if isinstance(prompt, RawPrompt):
            check_length(len(prompt.content))
            if not isinstance(prompt.content, str):
                self.check_token_ids(prompt.content, self.spec.decoder.input_vocab_size)
            return placeholders.from_raw(prompt, self._placeholders, self.tokenizer)
        limits.check_prompt(len(prompt.messages), counted_all=False)
        check_length(sum(len(p) for m in prompt.messages for p in m.parts if isinstance(p, str)))
        text = self.template.render(prompt)
        check_length(len(self.tokenizer.unescape(text)))
        # As in transformers: a processor adds a BOS that its template lacks; a tokenizer does not.
        encode = partial(self.tokenizer.encode_rendered, add_special_tokens=bool(self._cutter))
        return placeholders.from_text(text, self._placeholders, encode)


class _Assembly:
    """Fills a skeleton. A unit is spelled as one token, and widened after tokenizing."""

    def __init__(
        self,
        cutter: MediaCutter,
        skeleton: Skeleton,
        order: Sequence[int],
        tokenizer: ChatTokenizer,
    ) -> None:
        self._planner, self._library = cutter.planner, cutter.library
        self._skeleton = skeleton
        self._order = order
        self._unit_token_ids: list[Any] = [
            *map(tokenizer.backend.token_to_id, self._planner.unit_tokens.values())
        ]

    def length(self, layouts: Sequence[Layout]) -> int:
        shapes = (piece for layout in layouts for piece in layout if isinstance(piece, UnitShape))
        return len(self._spell(layouts)) + sum(
            self._planner.tokens_for(shape) - 1 for shape in shapes
        )

    def prompt(self, items: Sequence[Item], identity: ModelIdentity, row_bytes: int) -> Prompt:
        token_ids = np.array(self._spell([item.layout for item in items]), dtype=np.int32)
        places = iter(np.flatnonzero(np.isin(token_ids, self._unit_token_ids)).tolist())
        weights = (identity.config_digest, identity.weights_digest, identity.dtype.encode())
        widths = np.ones_like(token_ids)
        units, pixels, added = [], {}, 0
        for item in (items[number] for number in self._order):
            for index, shape in enumerate(p for p in item.layout if isinstance(p, UnitShape)):
                place = next(places)
                widths[place] = width = self._planner.tokens_for(shape)
                unit = Unit(digest(*weights, item.names[index]), shape.rows, shape.rows * row_bytes)
                units.append((Span(place + added, unit), shape))
                pixels[unit.key] = partial(self._library.pixels, item, index)
                added += width - 1
        return Prompt(self._planner.plan(token_ids.repeat(widths), units), pixels)

    def _spell(self, layouts: Sequence[Layout]) -> list[int]:
        def spelling(number: int, kind: MediaKind) -> str:
            token = self._planner.unit_tokens[kind]
            return "".join(piece if isinstance(piece, str) else token for piece in layouts[number])

        return self._skeleton.fill([*map(spelling, self._order, self._skeleton.kinds)])
