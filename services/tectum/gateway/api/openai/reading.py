"""From a body's bytes to rendered requests. A long body goes through this in a worker."""

import re
from dataclasses import dataclass
from typing import TypeVar

from pydantic import BaseModel

from tectum.gateway.api.openai.requests import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    StreamOptions,
    TokenizeBody,
)
from tectum.gateway.prompt.renderer import (
    MAX_BASE64_BYTES,
    MAX_MESSAGES_TO_COUNT,
    SHORT_TEXT_BYTES,
    PromptRenderer,
    RenderedRequest,
)
from tectum.gateway.request import MAX_MODEL_NAME_LENGTH, validating

Body = TypeVar("Body", bound=BaseModel)

_DATA_URL = re.compile(rb'"(?:url|image_url|video_url|file_data)"\s{0,8}:\s{0,8}"data:(?!text/)')
_FEW_COMMAS = 2**15  # A list of frames is one URL, with a comma between each two.
# The template's work grows with the messages and parts, however short they are. These are enough
# for 512 messages.
_FEW_QUOTES = 2**12


@dataclass(frozen=True)
class GenerationCall:
    requests: list[RenderedRequest]
    stream: bool
    stream_options: StreamOptions
    return_token_ids: bool
    echo: bool


@dataclass(frozen=True)
class TokenizeCall:
    request: RenderedRequest
    return_token_strs: bool


@dataclass(frozen=True)
class Detokenized:
    model: str
    text: str


def is_short(body: bytearray) -> bool:
    """Whether it has little besides its data: URLs, which cost nothing to parse."""
    if len(body) <= SHORT_TEXT_BYTES:
        return body.count(b'"') <= _FEW_QUOTES
    if len(body) > MAX_BASE64_BYTES:
        return False
    text_left = SHORT_TEXT_BYTES
    quotes = 0  # Counted between the URLs, because scanning a photo holds up the event loop.
    position = 0
    while url := _DATA_URL.search(body, position, position + text_left):
        text_left -= url.end() - position
        quotes += body.count(b'"', position, url.end())
        position = body.find(b'"', url.end())
        if position < 0:
            return False
    if len(body) - position > text_left:
        return False
    quotes += body.count(b'"', position)
    return quotes <= _FEW_QUOTES and body.count(b",") <= _FEW_COMMAS


def read_chat(body: bytearray, renderer: PromptRenderer, max_model_len: int) -> GenerationCall:
    return _generation_call(_parse(ChatBody, body, max_model_len), renderer, max_model_len)


def read_completion(
    body: bytearray, renderer: PromptRenderer, max_model_len: int
) -> GenerationCall:
    return _generation_call(_parse(CompletionBody, body, max_model_len), renderer, max_model_len)


def read_tokenize(body: bytearray, renderer: PromptRenderer, max_model_len: int) -> TokenizeCall:
    parsed = _parse(TokenizeBody, body, max(max_model_len, MAX_MESSAGES_TO_COUNT))
    with validating():
        request = parsed.generation_request()
    return TokenizeCall(renderer.render_to_count(request), parsed.return_token_strs)


def read_detokenize(body: bytearray, renderer: PromptRenderer, max_model_len: int) -> Detokenized:
    parsed = _parse(DetokenizeBody, body, max_model_len)
    return Detokenized(
        (parsed.model or "")[:MAX_MODEL_NAME_LENGTH], renderer.detokenize(parsed.tokens)
    )


def _parse(body_type: type[Body], body: bytearray, max_model_len: int) -> Body:
    with validating():
        parsed = body_type.model_validate_json(body, context={"max_model_len": max_model_len})
    body.clear()  # It may be most of this process's memory.
    return parsed


def _generation_call(
    body: ChatBody | CompletionBody, renderer: PromptRenderer, max_model_len: int
) -> GenerationCall:
    with validating():
        requests = body.generation_requests()
    return GenerationCall(
        renderer.render(requests, max_model_len),
        body.stream,
        body.stream_options,
        body.return_token_ids,
        echo=isinstance(body, CompletionBody) and body.echo,
    )
