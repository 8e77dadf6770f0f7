"""From a body's bytes to rendered requests. A long body goes through this in a worker."""

from dataclasses import dataclass

from tectum.gateway.api.http.bodies import parse_body
from tectum.gateway.api.openai.requests import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    StreamOptions,
    TokenizeBody,
)
from tectum.gateway.prompt.renderer import (
    MAX_MESSAGES_TO_COUNT,
    PromptRenderer,
    RenderedRequest,
)
from tectum.gateway.request import MAX_MODEL_NAME_LENGTH, validating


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


def read_chat(body: bytearray, renderer: PromptRenderer, max_model_len: int) -> GenerationCall:
    return _generation_call(parse_body(ChatBody, body, max_model_len), renderer, max_model_len)


def read_completion(
    body: bytearray, renderer: PromptRenderer, max_model_len: int
) -> GenerationCall:
    return _generation_call(
        parse_body(CompletionBody, body, max_model_len), renderer, max_model_len
    )


def read_tokenize(body: bytearray, renderer: PromptRenderer, max_model_len: int) -> TokenizeCall:
    parsed = parse_body(TokenizeBody, body, max(max_model_len, MAX_MESSAGES_TO_COUNT))
    with validating():
        request = parsed.generation_request()
    return TokenizeCall(renderer.render_to_count(request), parsed.return_token_strs)


def read_detokenize(body: bytearray, renderer: PromptRenderer, max_model_len: int) -> Detokenized:
    parsed = parse_body(DetokenizeBody, body, max_model_len)
    return Detokenized(
        (parsed.model or "")[:MAX_MODEL_NAME_LENGTH], renderer.detokenize(parsed.tokens)
    )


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
