"""Prompts and conversations, as Python programs write them, to the API's request."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypedDict

from tectum.client.media import Document, Image, Video
from tectum.client.messages import Json, refuse_audio, to_message, to_tool, to_tool_choice
from tectum.client.sampling_params import SamplingParams
from tectum.runtime.errors import InvalidRequest, quoted
from tectum.v1 import inference_pb2 as api

# Text, token ids, or vLLM's {"prompt": ..., "multi_modal_data": {"image": ..., "video": ...}}.
Prompt = str | Sequence[int] | Json
# OpenAI's messages, whose parts may also be strings, `Image`s, `Video`s and `Document`s.
Messages = Sequence[Json]

_PROMPT_KEYS = {
    "prompt",
    "prompt_token_ids",
    "multi_modal_data",
    "mm_processor_kwargs",
    "cache_salt",
}


class RequestOptions(TypedDict, total=False):
    model: str
    priority: int
    cache_salt: str
    mm_processor_kwargs: Json | None
    media_io_kwargs: Json | None


class ChatOptions(RequestOptions, total=False):
    tools: Sequence[Json] | None
    tool_choice: str | Json
    parallel_tool_calls: bool
    chat_template_kwargs: Json | None
    add_generation_prompt: bool
    continue_final_message: bool
    reasoning_effort: str | None
    separate_reasoning: bool  # By default true. If false, thinking stays in the text.


def prompt_request(
    prompt: Prompt, sampling: SamplingParams | None, options: RequestOptions
) -> api.GenerateRequest:
    if not isinstance(prompt, Mapping):
        prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
    fields = {**options, **prompt}
    media = fields.pop("multi_modal_data", None) or {}
    refuse_audio(media, "multi_modal_data")
    unknown = (prompt.keys() - _PROMPT_KEYS) | (media.keys() - {"image", "video"})
    if unknown:
        raise InvalidRequest(f"the prompt's {quoted(min(unknown))} is not supported")
    if fields.get("prompt_token_ids") is not None:  # As in vLLM, the text is then only a label.
        fields.pop("prompt", None)
    items: list[Image | Video | Document] = [
        *_images(media.get("image")),
        *_videos(media.get("video")),
    ]
    return _request(sampling, media=[item.part() for item in items], **fields)


def chat_request(
    messages: Messages, sampling: SamplingParams | None, options: ChatOptions
) -> api.GenerateRequest:
    fields: dict[str, Any] = {"separate_reasoning": True, **options}
    single_call = not fields.pop("parallel_tool_calls", True)
    choice = to_tool_choice(fields.get("tool_choice") or "auto")
    fields["tool_choice"] = {**choice, "single_call": single_call}
    tools = fields.get("tools") or ()
    fields["tools"] = [to_tool(tool, f"tools.{index}") for index, tool in enumerate(tools)]
    fields["messages"] = [
        to_message(message, f"messages.{index}") for index, message in enumerate(messages)
    ]
    return _request(sampling, **fields)


@contextmanager
def refusing_bad_values(what: str) -> Iterator[None]:
    """Protobuf raises ValueError for a value that does not fit its field."""
    try:
        yield
    except ValueError as error:
        raise InvalidRequest(f"{what} cannot be sent: {error}") from None


def _request(sampling: SamplingParams | None, **fields: Any) -> api.GenerateRequest:
    with refusing_bad_values("the request"):
        settings = (sampling or SamplingParams(max_tokens=None)).message()
        return api.GenerateRequest(sampling=settings, return_prompt_token_ids=True, **fields)


def _images(given: Any) -> list[Image | Document]:
    if given is None:
        return []
    several = isinstance(given, list | tuple) or _dimensions(given) == 4
    sources = given if several else [given]
    return [item if isinstance(item, Image | Document) else Image(item) for item in sources]


def _videos(given: Any) -> list[Video]:
    if given is None:
        return []
    if isinstance(given, Video):
        return [given]
    if isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], Mapping):
        return [Video(given[0], _sampled_rate(given[1]))]
    if isinstance(given, str | os.PathLike | bytes) or (len(given) and _is_frame(given[0])):
        return [Video(given)]
    return [video for item in given for video in _videos(item)]


def _is_frame(item: Any) -> bool:
    if isinstance(item, list | tuple | Video | str | os.PathLike | bytes):
        return False
    return _dimensions(item) < 4


def _dimensions(given: object) -> int:
    """Of an array or a tensor. Anything else has none."""
    return int(getattr(given, "ndim", 0))


def _sampled_rate(metadata: Json) -> float | None:
    """vLLM gives the source's rate, and which of its frames were kept."""
    fps = metadata.get("fps")
    kept = metadata.get("frames_indices")
    if fps and kept is not None and len(kept) > 1 and kept[-1] > kept[0]:
        return float(fps * (len(kept) - 1) / (kept[-1] - kept[0]))
    return fps
