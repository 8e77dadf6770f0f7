"""The prompts of embeddings and of reranking, and what each asks decode for."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby

from tectum.gateway.media.options import errors_name
from tectum.gateway.prompt.renderer import PromptRenderer, RenderedRequest, unpacked
from tectum.gateway.request import (
    Conversation,
    EmbeddingRequest,
    GenerationOptions,
    GenerationRequest,
    MediaPart,
    Message,
    Parts,
    RawPrompt,
    RerankRequest,
)
from tectum.protocol.pooling import Pooling
from tectum.runtime.errors import ContextLengthExceeded, InvalidRequest

# In all of a call's prompts together, each of which repeats a reranker's query. That is over ten
# times what OpenAI takes in one call.
MAX_CHARACTERS = 2**24
_CHARACTERS_PER_ITEM = 256  # What an image or a video counts for, since each is some work.

# Qwen's rerankers were trained on exactly these words.
_JUDGE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".'
)


@dataclass(frozen=True)
class _RerankWording:
    default_instruction: str
    before_query: str
    before_document: str
    for_nothing: str  # In the place of an empty query or document.


_QWEN3_VL_RERANKER = _RerankWording(
    "Given a search query, retrieve relevant candidates that answer the query.",
    before_query="<Query>:",
    before_document="\n<Document>:",
    for_nothing="NULL",
)
_QWEN3_RERANKER = _RerankWording(
    "Given a web search query, retrieve relevant passages that answer the query",
    before_query="\n<Query>: ",
    before_document="\n<Document>: ",
    for_nothing="",
)


@dataclass(frozen=True)
class PoolingPrompts:
    requests: list[RenderedRequest]
    pooling: Pooling
    operation: str  # For the call's trace.
    field: str  # What the request calls its list, for an error about one of them.


@dataclass(frozen=True)
class RenderedEmbedding:
    prompts: PoolingPrompts
    dimensions: int | None
    normalize: bool


@dataclass(frozen=True)
class RenderedRerank:
    prompts: PoolingPrompts
    top_n: int | None


def render_embedding(
    request: EmbeddingRequest, renderer: PromptRenderer, max_model_len: int
) -> RenderedEmbedding:
    config = renderer.pooling_config
    if config.problem:
        raise InvalidRequest(config.problem)
    check_dimensions(request.dimensions, renderer.spec.decoder.hidden_size)
    prompts = [_with_instruction(prompt, config.default_instruction) for prompt in request.prompts]
    _check_length(sum(map(_length_of, prompts)))
    rendered = _render_each(prompts, request.options, "input", renderer, max_model_len)
    return RenderedEmbedding(
        PoolingPrompts(rendered, Pooling(config.mode), "embeddings", "input"),
        request.dimensions,
        normalize=config.normalize if request.normalize is None else request.normalize,
    )


def render_rerank(
    request: RerankRequest, renderer: PromptRenderer, max_model_len: int
) -> RenderedRerank:
    pooling = Pooling(logit_token_ids=_score_token_ids(renderer))
    wording = _QWEN3_VL_RERANKER if renderer.planner else _QWEN3_RERANKER
    instruction = request.instruction or wording.default_instruction
    with errors_name("query"):
        query = _unpacked_once(request.query) if any(request.query) else (wording.for_nothing,)
    opening = _joined(f"<Instruct>: {instruction}", wording.before_query, *query)
    repeated = _length_of_parts(opening) * len(request.documents)
    _check_length(repeated + sum(map(_length_of_parts, request.documents)))

    def prompt_for(document: Parts) -> Conversation:
        shown = document if any(document) else (wording.for_nothing,)
        question = Message("user", _joined(*opening, wording.before_document, *shown))
        return Conversation(
            (Message("system", (_JUDGE,)), question),
            chat_template_kwargs={"enable_thinking": False},
        )

    prompts = [prompt_for(document) for document in request.documents]
    rendered = _render_each(prompts, request.options, "documents", renderer, max_model_len)
    return RenderedRerank(PoolingPrompts(rendered, pooling, "rerank", "documents"), request.top_n)


def check_dimensions(dimensions: int | None, width: int) -> None:
    if dimensions is not None and not 1 <= dimensions <= width:
        raise InvalidRequest(f"dimensions is {dimensions}, and must be from 1 to {width}")


@contextmanager
def errors_name_prompt(field: str, index: int, count: int) -> Iterator[None]:
    """One bad prompt refuses the whole call, whose client must then find it."""
    try:
        yield
    except InvalidRequest as error:
        if count == 1:
            raise
        if isinstance(error, ContextLengthExceeded):  # Clients know it by its first words.
            raise ContextLengthExceeded(f"{error}, in {field}.{index}") from None
        raise InvalidRequest(f"{field}.{index}: {error}") from None


def _render_each(
    prompts: Sequence[Conversation | RawPrompt],
    options: GenerationOptions,
    field: str,
    renderer: PromptRenderer,
    max_model_len: int,
) -> list[RenderedRequest]:
    rendered = []
    for index, prompt in enumerate(prompts):
        with errors_name_prompt(field, index, len(prompts)):
            rendered += renderer.render([GenerationRequest(prompt, options)], max_model_len)
    return rendered


def _with_instruction(
    prompt: Conversation | RawPrompt, instruction: str
) -> Conversation | RawPrompt:
    if not instruction or isinstance(prompt, RawPrompt):
        return prompt
    if prompt.messages[0].role in ("system", "developer"):
        return prompt
    return replace(prompt, messages=(Message("system", (instruction,)), *prompt.messages))


def _score_token_ids(renderer: PromptRenderer) -> tuple[int, ...]:
    config = renderer.pooling_config
    if config.problem:
        raise InvalidRequest(config.problem)
    yes, no = map(renderer.tokenizer.backend.token_to_id, ("yes", "no"))
    if not config.score_token_ids and (yes is None or no is None):
        raise InvalidRequest(
            "this model cannot rerank: its vocabulary lacks the token 'yes' or 'no', and its "
            "modules.json names no others"
        )
    return config.score_token_ids or (yes or 0, no or 0)


def _unpacked_once(parts: Parts) -> Parts:
    """All prompts then share the query's files, which are fetched and hashed only once."""
    media = iter(unpacked([part for part in parts if isinstance(part, MediaPart)], always=True))
    return tuple(part if isinstance(part, str) else next(media) for part in parts)


def _joined(*parts: str | MediaPart) -> Parts:
    """A template might put a newline between two texts."""
    joined: list[str | MediaPart] = []
    for is_text, grouped in groupby(parts, key=lambda part: isinstance(part, str)):
        run = list(grouped)
        joined += ["".join(map(str, run))] if is_text else run
    return tuple(joined)


def _length_of(prompt: Conversation | RawPrompt) -> int:
    if isinstance(prompt, RawPrompt):
        return len(prompt.content)
    return sum(_length_of_parts(message.parts) for message in prompt.messages)


def _length_of_parts(parts: Parts) -> int:
    return sum(len(part) if isinstance(part, str) else _CHARACTERS_PER_ITEM for part in parts)


def _check_length(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise InvalidRequest(
            f"the prompts have {characters} characters together, over the limit of "
            f"{MAX_CHARACTERS}; send them in several calls"
        )
