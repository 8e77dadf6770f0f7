"""All the work on a request's text: its template, its tokens and its grammar.

It needs no pod and no media, and has no state. So a short request is rendered in the gateway and a
long one in a worker, by the same code. What comes out is bounded by the context.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
from llguidance import LLTokenizer
from numpy.typing import NDArray

from tectum.gateway.media.options import MediaOptions, errors_name_item
from tectum.gateway.media.sources.data_urls import split_frame_list, without_base64
from tectum.gateway.output.reasoning import Thinking
from tectum.gateway.output.tools.formats import pick_format
from tectum.gateway.output.tools.parameter_types import ParameterTypes, ToolSchema
from tectum.gateway.prompt.branch_points import count_turns_after_user
from tectum.gateway.prompt.chat_template import ChatTemplate
from tectum.gateway.prompt.grammar import build_grammar, constrains_answer
from tectum.gateway.prompt.placeholders import SplitPrompt, split_chat, split_raw
from tectum.gateway.prompt.thinking import ThinkingPolicy, thinking_budget
from tectum.gateway.prompt.tokenizer import ChatTokenizer, check_token_ids
from tectum.gateway.request import (
    MAX_MODEL_NAME_LENGTH,
    Conversation,
    GenerationOptions,
    GenerationRequest,
    MediaPart,
    RawPrompt,
    Tool,
    ToolUse,
    source_bytes,
)
from tectum.models.registry import RegisteredModel
from tectum.protocol.grammar import grammar_tokenizer
from tectum.protocol.limits import check_prompt_length
from tectum.runtime.audio import AUDIO_IS_NOT_SERVED
from tectum.runtime.errors import InvalidRequest, StartupError
from tectum.runtime.settings import Settings

# For tokenizing and detokenizing, which take more than the context would.
_MAX_TOKENS_TO_CONVERT = 2**22
MAX_MESSAGES_TO_COUNT = 2**16
_RAW_PROMPT_OPENING_TOKENS = 64
_TEXT_START_CHARACTERS = 1024
# Work on a text of up to this length takes so little that it needs no worker.
SHORT_TEXT_BYTES = 2**16
# Media of up to this many bytes stay in base64 until they are decoded, which they may never be.
MAX_BASE64_BYTES = 16 * 2**20


@dataclass(frozen=True, eq=False)
class RenderedRequest:
    options: GenerationOptions  # Its structured_outputs are in `grammar` instead.
    is_chat: bool
    continues_text: bool
    # The prompt's token ids or, if it has media, the text around their placeholders.
    content: NDArray[np.int32] | SplitPrompt
    media: tuple[MediaPart, ...] = ()
    item_indices: Sequence[int] = ()  # The item of `media` that goes in each placeholder.
    text_start: str | None = None  # As the client wrote it, if it was a raw prompt.
    opening: bytes = b""  # Without media: what every turn of its conversation begins with.
    turns_after_user: int = 0  # Those of the model and its tools, since the user last spoke.
    thinking: Thinking | None = None  # None if reasoning is not separated from the answer.
    tool_use: ToolUse = field(default_factory=ToolUse)  # Its tools have only their names.
    callable_tools: Mapping[str, ParameterTypes] = field(default_factory=dict)  # By name.
    grammar: str = ""
    constrains_answer: bool = False  # Otherwise a grammar only limits the thinking.
    end_of_calls_id: int | None = None  # It ends the turn, whatever the generation config says.


class PromptRenderer:
    def __init__(self, model: RegisteredModel, settings: Settings, secret: str = "") -> None:
        self.spec = model.spec
        self.pooling_config = model.pooling_config
        self.planner = planner = model.load_planner() if model.family.takes_media else None
        self.media_options = MediaOptions(planner, settings) if planner else None
        self._placeholders = planner.placeholders if planner else {}
        self.tokenizer = ChatTokenizer(model.checkpoint, self._placeholders, secret)
        self._template = ChatTemplate(
            model.checkpoint,
            settings.chat_template,
            self.tokenizer,
            planner,
            settings.default_chat_template_kwargs,
        )
        self._thinking = ThinkingPolicy(
            settings.reasoning_parser, self._template.source, self.tokenizer, self.spec.decoder
        )
        self.model_thinks = self._thinking.has_format
        self.tool_format = pick_format(settings.tool_call_parser, self._template.tool_instructions)
        self._end_of_calls_id = self.tokenizer.backend.token_to_id(self.tool_format.result_tag)
        self._audio_token_id = self.tokenizer.backend.token_to_id(self.tokenizer.audio_token)
        if planner:
            for token in planner.unit_tokens.values():
                if not self.tokenizer.is_control(token):
                    raise StartupError(f"the tokenizer has no token {token}, which the model needs")

    @cached_property
    def grammar_tokenizer(self) -> LLTokenizer:
        vocab_size = self.spec.decoder.vocab_size
        return grammar_tokenizer(self.tokenizer.backend, vocab_size, self.tokenizer.stop_token_ids)

    def render(
        self, requests: Sequence[GenerationRequest], max_model_len: int
    ) -> list[RenderedRequest]:
        """The requests of one call, which differ only in their prompts."""
        first = requests[0]
        self._thinking.check(first)
        options = _bounded(first.options)
        rendered = [
            self._render(replace(request, options=options), max_model_len) for request in requests
        ]
        structured = first.options.structured_outputs
        tool_use = first.prompt.tool_use if isinstance(first.prompt, Conversation) else ToolUse()
        grammar = build_grammar(
            structured,
            tool_use,
            self.tool_format,
            self.tokenizer,
            rendered[0].thinking,  # Only a chat has any, and a call has only one chat.
            thinking_budget(options, max_model_len),
        )
        with_output_rules = partial(
            replace,
            tool_use=replace(
                tool_use, tools=tuple(Tool(name=tool.name) for tool in tool_use.tools)
            ),
            callable_tools=self._parameter_types(tool_use.callable_tools),
            grammar=grammar,
            constrains_answer=constrains_answer(structured, tool_use),
            end_of_calls_id=self._end_of_calls_id if tool_use.tools else None,
        )
        return [with_output_rules(request) for request in rendered]

    def render_to_count(self, request: GenerationRequest) -> RenderedRequest:
        """Also for a text that is too long to answer, which is what callers want to find out."""
        options = _bounded(request.options)
        return self._render(replace(request, options=options), _MAX_TOKENS_TO_CONVERT)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        if len(token_ids) > _MAX_TOKENS_TO_CONVERT:
            raise InvalidRequest(
                f"{len(token_ids)} tokens are over the limit of {_MAX_TOKENS_TO_CONVERT}"
            )
        check_token_ids(token_ids, self.spec.decoder.input_vocab_size, "tokens")
        # Only the batch call releases the GIL.
        (text,) = self.tokenizer.backend.decode_batch([list(token_ids)], skip_special_tokens=False)
        return str(text)

    def _parameter_types(self, tools: Sequence[Tool]) -> dict[str, ParameterTypes]:
        if self.tool_format.arguments_key:  # JSON shows its own types.
            return {tool.name: ParameterTypes() for tool in tools}
        return {tool.name: ToolSchema(tool.parameters).parameter_types() for tool in tools}

    def _render(self, request: GenerationRequest, max_model_len: int) -> RenderedRequest:
        self._check_media(request)
        prompt = request.prompt
        text_start = thinking = None
        turns_after_user = 0
        if isinstance(prompt, Conversation):
            split, thinking = self._split_chat(prompt, max_model_len)
            turns_after_user = count_turns_after_user(prompt)
            item_indices = split.match_parts(prompt.media, "the chat template's prompt")
        else:
            split = self._split_raw(prompt, max_model_len)
            item_indices = split.match_parts(prompt.media, "the prompt")
            if isinstance(prompt.content, str):
                text_start = prompt.content[:_TEXT_START_CHARACTERS]
        rendered = RenderedRequest(
            request.options,
            is_chat=isinstance(prompt, Conversation),
            continues_text=isinstance(prompt, RawPrompt) or prompt.continue_final_message,
            content=split,
            text_start=text_start,
            turns_after_user=turns_after_user,
            thinking=thinking,
        )
        if prompt.media:
            return replace(rendered, media=unpacked(prompt.media), item_indices=item_indices)
        token_ids = self.checked_ids(split.tokenize(self.tokenizer))
        return replace(rendered, content=token_ids, opening=opening_of(prompt, token_ids))

    def checked_ids(self, token_ids: Sequence[int]) -> NDArray[np.int32]:
        check_token_ids(token_ids, self.spec.decoder.input_vocab_size, "the prompt")
        ids = np.array(token_ids, dtype=np.int32)
        if self._audio_token_id is not None and self._audio_token_id in ids:
            raise InvalidRequest(
                f"the prompt has the placeholder {self.tokenizer.audio_token} (token "
                f"{self._audio_token_id}), but {AUDIO_IS_NOT_SERVED}"
            )
        return ids

    def _check_media(self, request: GenerationRequest) -> None:
        if self.media_options:
            self.media_options.check(request)
        elif parts := request.prompt.media:
            raise InvalidRequest(
                f"this model takes only text, and the request holds a {parts[0].kind} part"
            )

    def _split_chat(
        self, conversation: Conversation, max_model_len: int
    ) -> tuple[SplitPrompt, Thinking | None]:
        # Every message takes a token at least.
        check_prompt_length(len(conversation.messages), max_model_len, counted_all=False)
        parts = (part for message in conversation.messages for part in message.parts)
        characters = sum(len(part) for part in parts if isinstance(part, str))
        least_tokens = characters // self.tokenizer.max_token_length
        check_prompt_length(least_tokens, max_model_len, counted_all=False)
        rendered = self._template.render(conversation)
        rendered = self._thinking.with_begun_thinking(conversation, rendered)
        text = self.tokenizer.unescape(rendered)
        self.tokenizer.check_length(text, max_model_len)
        # In transformers, a multimodal model's processor adds a BOS that the template lacks, and a
        # text model's tokenizer does not.
        add_special_tokens = conversation.add_special_tokens
        if add_special_tokens is None:
            add_special_tokens = self.planner is not None
        split = split_chat(rendered, self._placeholders, add_special_tokens=add_special_tokens)
        return split, self._thinking.after(conversation, text)

    def _split_raw(self, prompt: RawPrompt, max_model_len: int) -> SplitPrompt:
        if isinstance(prompt.content, str):
            self.tokenizer.check_length(prompt.content, max_model_len)
        else:
            check_prompt_length(len(prompt.content), max_model_len, counted_all=not prompt.media)
            check_token_ids(prompt.content, self.spec.decoder.input_vocab_size, "the prompt")
        merges = self.planner is not None and self.planner.merges_newlines
        return split_raw(prompt, self._placeholders, self.tokenizer, merges_newlines=merges)


def _bounded(options: GenerationOptions) -> GenerationOptions:
    """Without the two fields that can be as long as the request."""
    model = options.model[:MAX_MODEL_NAME_LENGTH]
    return options.model_copy(update={"structured_outputs": None, "model": model})


def opening_of(prompt: Conversation | RawPrompt, token_ids: NDArray[np.int32]) -> bytes:
    """The system prompt is left out: many conversations share one, and every pod can cache it."""
    if isinstance(prompt, RawPrompt):
        return token_ids[:_RAW_PROMPT_OPENING_TOKENS].tobytes()
    from_user = (message for message in prompt.messages if message.role == "user")
    return repr(next(from_user, prompt.messages[0]).parts).encode()


def unpacked(parts: Sequence[MediaPart], *, always: bool = False) -> tuple[MediaPart, ...]:
    """Lists of frames are split, and large files leave base64. Any other part stays itself."""
    decodes = always or sum(source_bytes(part.source) for part in parts) > MAX_BASE64_BYTES
    results = []
    for number, part in enumerate(parts, start=1):
        with errors_name_item(number, part.kind):
            source = split_frame_list(part.source)
            source = without_base64(source) if decodes else source
            results.append(part if source == part.source else replace(part, source=source))
    return tuple(results)
