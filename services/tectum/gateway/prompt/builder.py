"""From a request's messages or raw prompt to a `Prompt`. What cannot be served is refused here."""

import asyncio
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tectum.gateway.context import CountBytes
from tectum.gateway.media.items import VideoItem
from tectum.gateway.media.processor import MultiModalProcessor
from tectum.gateway.media.sources.fetcher import SourceFetcher
from tectum.gateway.prompt.chat_template import ChatTemplate
from tectum.gateway.prompt.expansion import PlaceholderExpander
from tectum.gateway.prompt.placeholders import SplitPrompt, split_chat, split_raw
from tectum.gateway.prompt.prompt import Prompt, PromptMedia
from tectum.gateway.prompt.tokenizer import ChatTokenizer, check_token_ids
from tectum.gateway.request import Conversation, GenerationRequest, RawPrompt
from tectum.models.registry import RegisteredModel
from tectum.protocol.limits import DecodeLimits
from tectum.protocol.plan import Plan, consecutive_positions
from tectum.runtime.errors import InvalidRequest, StartupError
from tectum.runtime.settings import Settings
from tectum.v1.common_pb2 import ModelIdentity


class PromptBuilder:
    def __init__(self, model: RegisteredModel, settings: Settings, fetcher: SourceFetcher) -> None:
        self.spec = model.spec
        planner = model.load_planner() if model.family.takes_media else None
        self._processor = MultiModalProcessor(planner, settings, fetcher) if planner else None
        self._placeholders = planner.placeholders if planner else {}
        self.tokenizer = ChatTokenizer(model.checkpoint, self._placeholders)
        self.template = ChatTemplate(
            model.checkpoint, settings.chat_template, self.tokenizer, planner
        )
        if planner:
            for token in planner.unit_tokens.values():
                if not self.tokenizer.is_control(token):
                    raise StartupError(f"the tokenizer has no token {token}, which the model needs")

    def check(self, request: GenerationRequest) -> None:
        """Refuse the media that can be refused without looking at them."""
        if self._processor:
            self._processor.check(request)
        elif parts := request.prompt.media:
            raise InvalidRequest(
                f"this model takes only text, and the request holds a {parts[0].kind} part"
            )

    async def build(
        self,
        request: GenerationRequest,
        limits: DecodeLimits,
        identity: ModelIdentity,
        count_bytes: CountBytes,
    ) -> Prompt:
        """The prompt for decode pods that have these limits and these weights."""
        self.check(request)
        if isinstance(request.prompt, Conversation):
            split = await asyncio.to_thread(self._render_and_split, request.prompt, limits)
            item_indices = split.match_parts(request.prompt.media, "the chat template's prompt")
        else:
            split = await asyncio.to_thread(self._split_raw, request.prompt, limits)
            item_indices = split.match_parts(request.prompt.media, "the prompt")

        if self._processor and request.prompt.media:
            expander = PlaceholderExpander(self._processor.planner, split, item_indices)
            items = await self._processor.process(
                request, limits, count_bytes, expander.count_tokens
            )
            token_ids, units = await asyncio.to_thread(expander.expand, items)
            prompt = replace(
                self._text_prompt(request, token_ids),
                media=PromptMedia(units, self._processor, self.spec),
                video_frames=[i.item.clip.count for i in items if isinstance(i.item, VideoItem)],
            )
            return await asyncio.to_thread(prompt.for_weights, identity)
        token_ids = np.array(await asyncio.to_thread(split.tokenize), dtype=np.int32)
        return self._text_prompt(request, token_ids)

    def _text_prompt(self, request: GenerationRequest, token_ids: NDArray[np.int32]) -> Prompt:
        """A prompt whose plan has no units yet, and so has consecutive positions."""
        decoder = self.spec.decoder
        check_token_ids(token_ids.tolist(), decoder.input_vocab_size, "the prompt")
        positions = consecutive_positions(len(token_ids)).repeat(decoder.position_axes, axis=0)
        plan = Plan(token_ids, positions, cache_salt=request.options.cache_salt.encode())
        if isinstance(request.prompt, RawPrompt) and isinstance(request.prompt.content, str):
            return Prompt(plan, text=request.prompt.content)
        return Prompt(plan)

    def _render_and_split(self, conversation: Conversation, limits: DecodeLimits) -> SplitPrompt:
        # Every message takes a token at least.
        limits.check_prompt(len(conversation.messages), counted_all=False)
        parts = (part for message in conversation.messages for part in message.parts)
        self._check_length(sum(len(part) for part in parts if isinstance(part, str)), limits)
        rendered = self.template.render(conversation)
        self._check_length(len(self.tokenizer.unescape(rendered)), limits)
        # In transformers, a multimodal model's processor adds a BOS that the template lacks, and a
        # text model's tokenizer does not.
        is_multimodal = self._processor is not None
        return split_chat(
            rendered, self._placeholders, self.tokenizer, add_special_tokens=is_multimodal
        )

    def _split_raw(self, prompt: RawPrompt, limits: DecodeLimits) -> SplitPrompt:
        self._check_length(len(prompt.content), limits)
        if not isinstance(prompt.content, str):
            check_token_ids(prompt.content, self.spec.decoder.input_vocab_size, "the prompt")
        return split_raw(prompt, self._placeholders, self.tokenizer)

    def _check_length(self, characters: int, limits: DecodeLimits) -> None:
        """Refuse a text that is too long even in the longest tokens, without tokenizing it."""
        limits.check_prompt(characters // self.tokenizer.max_token_length, counted_all=False)
