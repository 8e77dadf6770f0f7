"""Parses a request's body, and tells whether that is too much work for the gateway itself."""

import re
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationInfo

from tectum.gateway.prompt.renderer import MAX_BASE64_BYTES, SHORT_TEXT_BYTES, RenderedRequest
from tectum.gateway.request import Json, validating
from tectum.protocol.limits import check_prompt_length

Body = TypeVar("Body", bound=BaseModel)

# The start of a file in base64: a data: URL, or the bare data of Anthropic's API.
_DATA_URL = re.compile(
    rb'"(?:url|image_url|video_url|file_data)"\s{0,8}:\s{0,8}"data:(?!text/)'
    rb'|"data"\s{0,8}:\s{0,8}"[A-Za-z0-9+/]{64}'
)
_FEW_COMMAS = 2**15  # A list of frames is one URL, with a comma between each two.
# The template's work grows with the messages and parts, however short they are. These are enough
# for 512 messages.
_FEW_QUOTES = 2**12


@dataclass(frozen=True)
class OneAnswerCall:
    """A body of the Responses or the Messages API, once it has been read."""

    request: RenderedRequest
    stream: bool
    return_token_ids: bool
    repeated_fields: Json = field(default_factory=dict)  # What the answer repeats of the request.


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
    return quotes <= _FEW_QUOTES and _has_few_commas(body)


def _has_few_commas(body: bytearray) -> bool:
    """Searching passes over a photo's base64 far faster than counting does."""
    position = -1
    for _ in range(_FEW_COMMAS + 1):
        position = body.find(b",", position + 1)
        if position < 0:
            return True
    return False


def check_message_count(messages: Any, info: ValidationInfo) -> Any:
    """Every message takes a token at least, and counting them costs less than validating."""
    if isinstance(messages, list) and info.context:
        check_prompt_length(len(messages), info.context["max_model_len"], counted_all=False)
    return messages


def parse_body(body_type: type[Body], body: bytearray, max_model_len: int) -> Body:
    with validating():
        parsed = body_type.model_validate_json(body, context={"max_model_len": max_model_len})
    body.clear()  # It may be most of this process's memory.
    return parsed
