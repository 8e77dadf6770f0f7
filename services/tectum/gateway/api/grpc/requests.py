"""Public protobuf messages to the one validated request."""

import json
from typing import Any

from google.protobuf.json_format import MessageToDict
from google.protobuf.struct_pb2 import Struct
from pydantic import TypeAdapter

from tectum.gateway.media.sources import File, Frames, RawImage, Source
from tectum.gateway.request import (
    ROLES,
    Conversation,
    GenerationOptions,
    GenerationRequest,
    Json,
    MediaPart,
    Message,
    RawPrompt,
    Tool,
    ToolCall,
    ToolUse,
    validating,
)
from tectum.models.planner import MediaKind
from tectum.runtime.errors import InvalidRequest, quoted
from tectum.v1 import inference_pb2 as api

_CHAT_FIELDS = {
    "tools",
    "tool_choice",
    "chat_template_kwargs",
    "add_generation_prompt",
    "continue_final_message",
}
_RAW_FIELDS = {"media", "add_special_tokens"}
_SCHEMA = TypeAdapter(Json)


def generation_request(request: api.GenerateRequest) -> GenerationRequest:
    if sum(map(bool, (request.messages, request.prompt, request.prompt_token_ids))) != 1:
        raise InvalidRequest("set exactly one of messages, prompt and prompt_token_ids")
    given = {field.name for field, _ in request.ListFields()}
    for name in sorted(given & (_RAW_FIELDS if request.messages else _CHAT_FIELDS)):
        raise InvalidRequest(
            f"{name} cannot be used {'with' if request.messages else 'without'} messages"
        )
    with validating():
        prompt = _conversation(request) if request.messages else _raw_prompt(request)
        return GenerationRequest(prompt, _options(request))


def _options(request: api.GenerateRequest) -> GenerationOptions:
    # Sampling's fields are named as the options are, and only those that are set are listed.
    sampling = request.sampling
    fields: Json = {field.name: value for field, value in sampling.ListFields()}
    fields |= {
        "stop": list(sampling.stop),
        "stop_token_ids": list(sampling.stop_token_ids),
        "logit_bias": dict(sampling.logit_bias),
        "structured_outputs": _structure(sampling.structured_outputs),
        "model": request.model,
        "priority": request.priority,
        "cache_salt": request.cache_salt,
        "mm_processor_kwargs": _json(request.mm_processor_kwargs, "mm_processor_kwargs"),
        "media_io_kwargs": _json(request.media_io_kwargs, "media_io_kwargs"),
    }
    return GenerationOptions.model_validate(fields)


def _structure(structure: api.StructuredOutputs) -> Json | None:
    fields: Json = {field.name: value for field, value in structure.ListFields()}
    return fields | {"choice": list(structure.choice) or None} if fields else None


def _json(struct: Struct, name: str) -> Json:
    def whole_if_possible(text: str) -> float:  # A Struct has only doubles.
        return int(number) if (number := float(text)).is_integer() else number

    try:
        return dict(json.loads(json.dumps(MessageToDict(struct)), parse_float=whole_if_possible))
    except ValueError as error:
        raise InvalidRequest(f"{name} is not valid JSON: {error}") from None


def _raw_prompt(request: api.GenerateRequest) -> RawPrompt:
    parts = [*map(_part, request.media)]
    media = tuple(part for part in parts if isinstance(part, MediaPart))
    if len(media) < len(parts):
        raise InvalidRequest("media can hold only images and videos")
    add_special_tokens = request.add_special_tokens or not request.HasField("add_special_tokens")
    return RawPrompt(request.prompt or tuple(request.prompt_token_ids), media, add_special_tokens)


def _conversation(request: api.GenerateRequest) -> Conversation:
    choice = request.tool_choice
    modes: dict[int, Any] = {
        choice.MODE_UNSPECIFIED: "auto",
        choice.MODE_AUTO: "auto",
        choice.MODE_NONE: "none",
        choice.MODE_REQUIRED: "required",
    }
    if choice.mode not in modes:
        raise InvalidRequest(f"tool_choice.mode is {choice.mode}, which is not a known mode")
    mode: Any = "required" if choice.name else modes[choice.mode]
    return Conversation(
        tuple(map(_message, request.messages)),
        ToolUse(tuple(map(_tool, request.tools)), mode, choice.name, not choice.single_call),
        _json(request.chat_template_kwargs, "chat_template_kwargs"),
        request.add_generation_prompt
        if request.HasField("add_generation_prompt")
        else not request.continue_final_message,
        request.continue_final_message,
    )


def _tool(tool: api.Tool) -> Tool:
    with validating(f"the parameters of the tool {quoted(tool.name)}"):
        parameters = _SCHEMA.validate_json(tool.parameters) if tool.parameters else None
    return Tool(
        name=tool.name,
        description=tool.description or None,
        parameters=parameters,
        strict=tool.strict or None,
    )


def _message(message: api.Message) -> Message:
    calls = tuple(ToolCall(call.id, call.name, call.arguments) for call in message.tool_calls)
    for role in ROLES:
        if message.role == role:
            return Message(
                role, tuple(map(_part, message.parts)), calls, message.tool_call_id, message.name
            )
    raise InvalidRequest(f"the role {quoted(message.role)} is not one of {', '.join(ROLES)}")


def _part(part: api.Part) -> str | MediaPart:
    match part.WhichOneof("content"):
        case "text":
            return part.text
        case "image":
            return MediaPart(MediaKind.IMAGE, _source(part.image), part.image.low_detail)
        case "video":
            return MediaPart(MediaKind.VIDEO, _source(part.video))
    raise InvalidRequest("a part must have a text, an image or a video")


def _source(media: api.Media) -> Source:
    if not media.HasField("frames"):
        return _file(media)
    fps = media.frames.fps if media.frames.HasField("fps") else None
    if fps is not None and not 0.001 <= fps <= 1000:
        raise InvalidRequest(f"frames.fps is {fps}; it must be from 0.001 to 1000")
    return Frames(tuple(map(_file, media.frames.images)), fps)


def _file(media: api.Media) -> File:
    if media.HasField("pixels"):
        return RawImage(media.pixels.width, media.pixels.height, media.pixels.rgb)
    return media.url or media.data
