"""From a message's bytes to a rendered request. A long message goes through this in a worker."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from tectum.gateway.api.grpc.requests import embedding_request, generation_request, rerank_request
from tectum.gateway.prompt.pooling import (
    RenderedEmbedding,
    RenderedRerank,
    render_embedding,
    render_rerank,
)
from tectum.gateway.prompt.renderer import (
    MAX_MESSAGES_TO_COUNT,
    SHORT_TEXT_BYTES,
    PromptRenderer,
    RenderedRequest,
)
from tectum.gateway.request import MAX_MODEL_NAME_LENGTH
from tectum.protocol.limits import check_prompt_length
from tectum.runtime.errors import InvalidRequest
from tectum.v1 import inference_pb2 as api

M = TypeVar("M", bound=Message)

# Parsing can take thirty times a message's size, if it is all empty parts. So only one of up to
# this size is parsed just to see whether it is a photo with a short question.
_MAX_INSPECTED_BYTES = 4 * 2**20
# The template's work grows with the messages and parts, however short they are.
_FEW_MESSAGES = 512
_FEW_PARTS = 1024


@dataclass(frozen=True)
class GenerateCall:
    request: RenderedRequest
    return_prompt_token_ids: bool
    merge_tokens: bool


def is_short(data: bytes, message_type: type[Message]) -> bool:
    """Whether it has little besides its files."""
    if len(data) > _MAX_INSPECTED_BYTES or message_type is api.RerankRequest:
        return False  # A reranker's query is rendered again for each document.
    if message_type is api.GenerateRequest:
        request = parse(api.GenerateRequest, data)
    elif message_type is api.TokenizeRequest:
        request = parse(api.TokenizeRequest, data).request
    elif message_type is api.EmbedRequest:
        inputs = parse(api.EmbedRequest, data).inputs
        if len(inputs) > _FEW_MESSAGES:
            return False
        request = api.GenerateRequest()
        for given in inputs:
            request.MergeFrom(api.GenerateRequest(messages=given.messages, media=given.media))
    else:
        return len(data) <= SHORT_TEXT_BYTES
    if len(request.messages) > _FEW_MESSAGES:
        return False
    pieces = sum(len(message.parts) + len(message.tool_calls) for message in request.messages)
    if len(request.media) + pieces > _FEW_PARTS:
        return False
    text_bytes = len(data)
    for part in _parts(request):
        for media in (part.image, part.video, part.document):
            if len(media.frames.images) <= _FEW_PARTS and media.url.count(",") <= _FEW_PARTS:
                text_bytes -= media.ByteSize()
    return text_bytes <= SHORT_TEXT_BYTES


def read_generate(data: bytes, renderer: PromptRenderer, max_model_len: int) -> GenerateCall:
    message = parse(api.GenerateRequest, data)
    check_prompt_length(len(message.messages), max_model_len, counted_all=False)
    (request,) = renderer.render([generation_request(message)], max_model_len)
    return GenerateCall(request, message.return_prompt_token_ids, message.merge_tokens)


def read_embed(data: bytes, renderer: PromptRenderer, max_model_len: int) -> RenderedEmbedding:
    message = parse(api.EmbedRequest, data)
    most_messages = max((len(given.messages) for given in message.inputs), default=0)
    check_prompt_length(most_messages, max_model_len, counted_all=False)
    return render_embedding(embedding_request(message), renderer, max_model_len)


def read_rerank(data: bytes, renderer: PromptRenderer, max_model_len: int) -> RenderedRerank:
    return render_rerank(rerank_request(parse(api.RerankRequest, data)), renderer, max_model_len)


def read_tokenize(data: bytes, renderer: PromptRenderer, max_model_len: int) -> RenderedRequest:
    message = parse(api.TokenizeRequest, data).request
    limit = max(max_model_len, MAX_MESSAGES_TO_COUNT)
    check_prompt_length(len(message.messages), limit, counted_all=False)
    return renderer.render_to_count(generation_request(message))


def read_detokenize(data: bytes, renderer: PromptRenderer, max_model_len: int) -> tuple[str, str]:
    """The model's name, and the text."""
    message = parse(api.DetokenizeRequest, data)
    return message.model[:MAX_MODEL_NAME_LENGTH], renderer.detokenize(message.token_ids)


def parse(message_type: type[M], data: bytes) -> M:
    try:
        return message_type.FromString(data)
    except DecodeError as error:
        raise InvalidRequest(
            f"the message is malformed, or nested over 100 deep: {error}"
        ) from None


def _parts(request: api.GenerateRequest) -> Iterator[api.Part]:
    yield from request.media
    for message in request.messages:
        yield from message.parts
