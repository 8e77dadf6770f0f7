"""Embeddings and reranking: the API's requests, and their results in the shape of vLLM's."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tectum.client.messages import Json, to_message, to_parts
from tectum.client.requests import RequestOptions, prompt_request, refusing_bad_values
from tectum.runtime.errors import InvalidRequest
from tectum.v1 import inference_pb2 as api

# Text, an `Image`, a `Video`, a `Document`, one of OpenAI's parts, or a list of any of these.
Content = Any
# A prompt as `generate` takes it, a conversation as `chat` takes it, or content.
Embeddable = Any


class EmbedOptions(RequestOptions, total=False):
    instruction: str  # With it, every input is a user's message under this system message.
    dimensions: int | None
    normalize: bool | None


class RerankOptions(RequestOptions, total=False):
    instruction: str
    top_n: int | None


@dataclass(frozen=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(frozen=True)
class EmbeddingRequestOutput:
    request_id: str
    outputs: EmbeddingOutput
    usage: api.Usage  # The prompt's tokens, and what the model saw of its media.


@dataclass(frozen=True)
class RankedDocument:
    index: int  # Its place among the documents that were given.
    relevance_score: float
    usage: api.Usage


def as_inputs(inputs: Embeddable | Sequence[Embeddable]) -> Sequence[Embeddable]:
    """A list is several inputs, unless it is token ids or messages."""
    is_list = isinstance(inputs, list | tuple)
    return inputs if is_list and not (_is_token_ids(inputs) or _is_chat(inputs)) else [inputs]


def embed_request(inputs: Embeddable, options: EmbedOptions) -> api.EmbedRequest:
    fields: dict[str, Any] = {**options}
    instruction = fields.pop("instruction", "")
    given = enumerate(as_inputs(inputs))
    embedded = [_embed_input(one, instruction, f"inputs.{index}") for index, one in given]
    with refusing_bad_values("the request"):
        return api.EmbedRequest(inputs=embedded, **fields)


def rerank_request(
    query: Content, documents: Sequence[Content], options: RerankOptions
) -> api.RerankRequest:
    if not isinstance(documents, list | tuple):
        raise InvalidRequest(f"documents is a {type(documents).__name__}, and must be a list")
    query_parts = to_parts(query, "query")
    each = [
        api.RerankDocument(parts=to_parts(document, f"documents.{index}"))
        for index, document in enumerate(documents)
    ]
    fields: dict[str, Any] = {**options}
    with refusing_bad_values("the request"):
        return api.RerankRequest(query=query_parts, documents=each, **fields)


def embedding_outputs(response: api.EmbedResponse) -> list[EmbeddingRequestOutput]:
    return [
        EmbeddingRequestOutput(secrets.token_hex(8), EmbeddingOutput(list(one.values)), one.usage)
        for one in response.embeddings
    ]


def ranked_documents(response: api.RerankResponse) -> list[RankedDocument]:
    return [RankedDocument(r.index, r.relevance_score, r.usage) for r in response.results]


def _embed_input(given: Embeddable, instruction: str, path: str) -> api.EmbedInput:
    system = [api.Message(role="system", parts=[api.Part(text=instruction)])] if instruction else []
    if _is_chat(given):
        messages = [to_message(message, f"{path}.{index}") for index, message in enumerate(given)]
        return api.EmbedInput(messages=[*system, *messages])
    is_raw = _is_token_ids(given) or (isinstance(given, Mapping) and _is_prompt(given))
    if is_raw and instruction:
        raise InvalidRequest(f"{path} is a raw prompt, which cannot take an instruction")
    if is_raw or (isinstance(given, str) and not instruction):
        raw = prompt_request(given, None, {})
        if raw.cache_salt or raw.mm_processor_kwargs:
            raise InvalidRequest(f"{path}: give cache_salt and mm_processor_kwargs as keywords")
        return api.EmbedInput(
            prompt=raw.prompt, prompt_token_ids=raw.prompt_token_ids, media=raw.media
        )
    return api.EmbedInput(messages=[*system, api.Message(role="user", parts=to_parts(given, path))])


def _is_prompt(given: Json) -> bool:
    return "prompt" in given or "prompt_token_ids" in given


def _is_token_ids(given: object) -> bool:
    return isinstance(given, list | tuple) and bool(given) and isinstance(given[0], int)


def _is_chat(given: object) -> bool:
    if not (isinstance(given, list | tuple) and given):
        return False
    return isinstance(given[0], Mapping) and "role" in given[0]
