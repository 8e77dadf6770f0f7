"""From a request's prompt to a plan. Everything that can be refused is refused here."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from pydantic import BaseModel

from tectum.gateway.media.library import Item, MediaLibrary
from tectum.gateway.request import Conversation, GenerationRequest, MediaPart, Message, validating
from tectum.gateway.tokenizer import ChatTokenizer
from tectum.models.planner import Planner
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


class TextPrompter:
    """Plans for a model that takes only text."""

    def __init__(self, model: Model, tokenizer: ChatTokenizer) -> None:
        self.tokenizer = tokenizer
        self._spec = model.spec

    async def prompt(
        self, request: GenerationRequest, limits: DecodeLimits, identity: ModelIdentity
    ) -> Prompt:
        match request.prompt:
            case Conversation() as conversation:
                self._check_length([p for m in conversation.messages for p in m.parts], limits)
                limits.check_prompt(len(conversation.messages), counted_all=False)
                prompt = await self._chat(conversation, request, limits, identity)
            case str(text):
                self._check_length([text], limits)
                prompt = self._plain(await asyncio.to_thread(self.tokenizer.encode_raw, text))
            case token_ids:
                prompt = self._plain(list(token_ids))
        salt = request.options.cache_salt.encode()
        return replace(prompt, plan=replace(prompt.plan, cache_salt=salt))

    def _check_length(self, parts: list[str | MediaPart], limits: DecodeLimits) -> None:
        """Refuse a huge text without spending minutes to count its tokens."""
        characters = sum(len(part) for part in parts if isinstance(part, str))
        limits.check_prompt(characters // self.tokenizer.longest_token, counted_all=False)

    async def _chat(
        self,
        conversation: Conversation,
        request: GenerationRequest,
        limits: DecodeLimits,
        identity: ModelIdentity,
    ) -> Prompt:
        if conversation.media:
            kind = conversation.media[0].kind
            raise InvalidRequest(f"this model takes only text, and the request holds a {kind} part")
        encode = self.tokenizer.encode_rendered
        return self._plain(await asyncio.to_thread(lambda: encode(self._render(conversation))))

    def _render(self, conversation: Conversation) -> str:
        return self.tokenizer.render(
            [
                {"role": "system" if m.role == "developer" else m.role, "content": self._content(m)}
                for m in conversation.messages
            ]
        )

    def _content(self, message: Message) -> str | list[dict[str, Any]]:
        return self.tokenizer.escape("\n".join(p for p in message.parts if isinstance(p, str)))

    def _plain(self, token_ids: list[int]) -> Prompt:
        decoder = self._spec.decoder
        for token_id in token_ids:
            if not 0 <= token_id < decoder.vocab_size:
                raise InvalidRequest(
                    f"token id {token_id} is outside the vocabulary of {decoder.vocab_size}"
                )
        positions = consecutive_positions(len(token_ids)).repeat(decoder.rotary.axes, axis=0)
        return Prompt(Plan(np.array(token_ids, dtype=np.int32), positions))


class MediaPrompter(TextPrompter):
    def __init__(
        self, model: Model, tokenizer: ChatTokenizer, planner: Planner[Any], settings: Settings
    ) -> None:
        super().__init__(model, tokenizer)
        self._library = MediaLibrary(planner, settings)
        self._planner = planner
        self._placeholder = re.compile("|".join(map(re.escape, planner.placeholders.values())))
        self._unit_token_id = tokenizer.raw.token_to_id(planner.unit_token)
        self._defaults: BaseModel = planner.default_options
        try:
            self._defaults = self._options(
                settings.mm_processor_kwargs or {}, "--mm-processor-kwargs"
            )
        except InvalidRequest as error:
            raise StartupError(str(error)) from None

    def _options(self, overrides: Mapping[str, Any], name: str) -> BaseModel:
        with validating(name):
            return self._defaults.model_validate({**self._defaults.model_dump(), **overrides})

    def _content(self, message: Message) -> list[dict[str, Any]]:
        return [
            {"type": "text", "text": self.tokenizer.escape(part)}
            if isinstance(part, str)
            else self._planner.template_part(part.kind)
            for part in message.parts or [""]
        ]

    async def _chat(
        self,
        conversation: Conversation,
        request: GenerationRequest,
        limits: DecodeLimits,
        identity: ModelIdentity,
    ) -> Prompt:
        options = self._options(request.options.mm_processor_kwargs, "mm_processor_kwargs")
        salt = request.options.cache_salt.encode()
        items: list[Item] = []
        rows = 0
        for number, part in enumerate(conversation.media, start=1):
            limits.check_prompt(rows, counted_all=False)
            try:
                if part.kind not in self._planner.placeholders:
                    raise InvalidRequest(f"this model does not take {part.kind}")
                items.append(await self._library.add(part, options, salt))
            except InvalidRequest as error:
                raise InvalidRequest(f"media item {number} ({part.kind}): {error}") from None
            rows += sum(cut.shape.rows for cut in items[-1].cuts)
        return await asyncio.to_thread(self._assemble, conversation, items, identity)

    def _assemble(
        self, conversation: Conversation, items: list[Item], identity: ModelIdentity
    ) -> Prompt:
        text, *after_each = self._placeholder.split(self._render(conversation))
        if len(after_each) != len(items):
            raise InvalidRequest(
                f"the chat template placed {len(after_each)} of the {len(items)} media items"
            )
        # A unit is spelled with one token here, and widened to its rows after tokenizing.
        for item, after in zip(items, after_each, strict=True):
            spelled = (p if isinstance(p, str) else self._planner.unit_token for p in item.pieces)
            text += "".join(spelled) + after
        token_ids = np.array(self.tokenizer.encode_rendered(text), dtype=np.int32)

        cuts = [(item, index, cut) for item in items for index, cut in enumerate(item.cuts)]
        places = np.flatnonzero(token_ids == self._unit_token_id).tolist()
        weights = (identity.config_digest, identity.weights_digest, identity.dtype.encode())
        row_bytes = self._spec.embedding_row_bytes(identity.dtype)
        widths = np.ones_like(token_ids)
        units, pixels, added = [], {}, 0
        for place, (item, index, cut) in zip(places, cuts, strict=True):
            rows = widths[place] = cut.shape.rows
            unit = Unit(digest(*weights, cut.name), rows, rows * row_bytes)
            units.append((Span(place + added, unit), cut.shape))
            pixels[unit.key] = partial(self._library.pixels, item, index)
            added += rows - 1
        return Prompt(self._planner.plan(token_ids.repeat(widths), units), pixels)


def load_prompter(model: Model, settings: Settings) -> TextPrompter:
    if not model.family.takes_media:
        return TextPrompter(model, ChatTokenizer(model.checkpoint, placeholders=()))
    planner = model.load_planner()
    tokenizer = ChatTokenizer(model.checkpoint, planner.placeholders.values())
    return MediaPrompter(model, tokenizer, planner, settings)
