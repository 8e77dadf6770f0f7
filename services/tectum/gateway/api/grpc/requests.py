"""Public protobuf messages to the validated requests."""

import json
from dataclasses import replace

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message as WireMessage
from google.protobuf.struct_pb2 import Struct
from pydantic import TypeAdapter

from tectum.gateway.media.sources.files import by_its_format
from tectum.gateway.prompt.pooling import errors_name_prompt
from tectum.gateway.request import (
    ROLES,
    Conversation,
    EmbeddingRequest,
    File,
    Frames,
    GenerationOptions,
    GenerationRequest,
    Json,
    MediaPart,
    Message,
    PartKwargs,
    RawImage,
    RawPrompt,
    ReasoningEffort,
    RerankRequest,
    Source,
    TimeRange,
    Tool,
    ToolCall,
    ToolMode,
    ToolUse,
    check_pooled_count,
    validating,
    variables_for_effort,
)
from tectum.models.planner import MediaKind
from tectum.protocol.page_ranges import ALL_PAGES, PageRanges
from tectum.runtime.errors import InvalidRequest, quoted
from tectum.v1 import inference_pb2 as api

_CHAT_FIELDS = {
    "tools",
    "tool_choice",
    "chat_template_kwargs",
    "add_generation_prompt",
    "continue_final_message",
    "separate_reasoning",
    "reasoning_effort",
}
_RAW_FIELDS = {"media", "add_special_tokens"}
_TOOL_CHOICES: dict[int, ToolMode] = {
    api.ToolChoice.MODE_UNSPECIFIED: "auto",
    api.ToolChoice.MODE_AUTO: "auto",
    api.ToolChoice.MODE_NONE: "none",
    api.ToolChoice.MODE_REQUIRED: "required",
}
_SCHEMA = TypeAdapter(Json)
_EFFORT: TypeAdapter[ReasoningEffort | None] = TypeAdapter(ReasoningEffort | None)


def generation_request(request: api.GenerateRequest) -> GenerationRequest:
    with validating():
        return GenerationRequest(_prompt(request), _options(request))


def embedding_request(request: api.EmbedRequest) -> EmbeddingRequest:
    check_pooled_count(len(request.inputs), "inputs")
    prompts = []
    for index, given in enumerate(request.inputs):
        with errors_name_prompt("inputs", index, len(request.inputs)), validating():
            prompts.append(_prompt_to_embed(given))
    return EmbeddingRequest(
        prompts,
        _pooling_options(request),
        dimensions=request.dimensions if request.HasField("dimensions") else None,
        normalize=request.normalize if request.HasField("normalize") else None,
    )


def rerank_request(request: api.RerankRequest) -> RerankRequest:
    check_pooled_count(len(request.documents), "documents")
    documents = []
    for index, document in enumerate(request.documents):
        with errors_name_prompt("documents", index, len(request.documents)):
            documents.append(tuple(map(_part, document.parts)))
    query = tuple(map(_part, request.query))
    options = _pooling_options(request)
    return RerankRequest(query, documents, options, request.instruction, request.top_n or None)


def _pooling_options(request: api.EmbedRequest | api.RerankRequest) -> GenerationOptions:
    with validating():
        return GenerationOptions.for_pooling(**_shared_options(request))


def _prompt_to_embed(given: api.EmbedInput) -> Conversation | RawPrompt:
    """An input's fields are GenerateRequest's, but messages may have add_special_tokens too."""
    fields = set_fields(given)
    add_special_tokens = fields.pop("add_special_tokens", None) if given.messages else None
    prompt = _prompt(api.GenerateRequest(**fields))
    if isinstance(prompt, Conversation):
        return replace(prompt, add_special_tokens=add_special_tokens)
    return prompt


def _prompt(request: api.GenerateRequest) -> Conversation | RawPrompt:
    prompts = [request.messages, request.prompt, request.prompt_token_ids]
    if sum(1 for prompt in prompts if prompt) != 1:
        raise InvalidRequest("set exactly one of messages, prompt and prompt_token_ids")
    given = {field.name for field, _ in request.ListFields()}
    if request.messages and given & _RAW_FIELDS:
        raise InvalidRequest(f"{min(given & _RAW_FIELDS)} cannot be used with messages")
    if not request.messages and given & _CHAT_FIELDS:
        raise InvalidRequest(f"{min(given & _CHAT_FIELDS)} cannot be used without messages")
    return _conversation(request) if request.messages else _raw_prompt(request)


def _options(request: api.GenerateRequest) -> GenerationOptions:
    fields = sampling_fields(request.sampling) | _shared_options(request)
    return GenerationOptions.model_validate(fields)


def sampling_fields(sampling: api.Sampling) -> Json:
    # Sampling's fields have the options' names.
    fields = set_fields(sampling)
    return fields | {
        "stop": list(sampling.stop),
        "stop_token_ids": list(sampling.stop_token_ids),
        "logit_bias": dict(sampling.logit_bias),
        "structured_outputs": _structured_outputs(sampling.structured_outputs),
    }


def _shared_options(request: api.GenerateRequest | api.EmbedRequest | api.RerankRequest) -> Json:
    return {
        "model": request.model,
        "priority": request.priority,
        "cache_salt": request.cache_salt,
        "mm_processor_kwargs": struct_as_json(request.mm_processor_kwargs, "mm_processor_kwargs"),
        "media_io_kwargs": struct_as_json(request.media_io_kwargs, "media_io_kwargs"),
    }


def _structured_outputs(message: api.StructuredOutputs) -> Json | None:
    fields = set_fields(message)
    if not fields:
        return None
    return fields | {"choice": list(message.choice) or None}


def set_fields(message: WireMessage) -> Json:
    """Only those that the client has set, so that defaults apply to the others."""
    return {field.name: value for field, value in message.ListFields()}


def struct_as_json(struct: Struct, name: str) -> Json:
    try:
        return dict(json.loads(json.dumps(MessageToDict(struct)), parse_float=_int_if_whole))
    except ValueError as error:
        raise InvalidRequest(f"{name} is not valid JSON: {error}") from None


def _int_if_whole(text: str) -> float:
    """A Struct holds every number as a double, so the client's 3 arrives as 3.0."""
    number = float(text)
    return int(number) if number.is_integer() else number


def _raw_prompt(request: api.GenerateRequest) -> RawPrompt:
    parts = [_part(part) for part in request.media]
    media = tuple(part for part in parts if isinstance(part, MediaPart))
    if len(media) < len(parts):
        raise InvalidRequest("media can hold only images, videos and documents")
    return RawPrompt(
        content=request.prompt or tuple(request.prompt_token_ids),
        media=media,
        add_special_tokens=request.add_special_tokens or not request.HasField("add_special_tokens"),
    )


def _conversation(request: api.GenerateRequest) -> Conversation:
    choice = request.tool_choice
    if choice.mode not in _TOOL_CHOICES:
        raise InvalidRequest(f"tool_choice.mode is {choice.mode}, which is not a known mode")
    if request.HasField("add_generation_prompt"):
        add_generation_prompt = request.add_generation_prompt
    else:
        add_generation_prompt = not request.continue_final_message
    variables = struct_as_json(request.chat_template_kwargs, "chat_template_kwargs")
    return Conversation(
        messages=tuple(_message(message) for message in request.messages),
        tool_use=ToolUse(
            tools=tuple(_tool(tool) for tool in request.tools),
            choice="required" if choice.name else _TOOL_CHOICES[choice.mode],
            named=choice.name,
            parallel=not choice.single_call,
            allowed=frozenset(choice.allowed_tools) or None,
            broken_calls_as_text=True,
        ),
        chat_template_kwargs=effort_variables(request.reasoning_effort) | variables,
        add_generation_prompt=add_generation_prompt,
        continue_final_message=request.continue_final_message,
        separate_reasoning=_separate_reasoning(request),
    )


def effort_variables(reasoning_effort: str) -> Json:
    with validating("reasoning_effort"):
        return variables_for_effort(_EFFORT.validate_python(reasoning_effort or None))


def _separate_reasoning(request: api.GenerateRequest) -> bool | None:
    if request.HasField("separate_reasoning"):
        return request.separate_reasoning
    # These two fields are as new as the one for reasoning, so a client that sets them knows it.
    if request.reasoning_effort or request.sampling.HasField("thinking_token_budget"):
        return True
    return None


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
    if message.role not in ROLES:
        raise InvalidRequest(f"the role {quoted(message.role)} is not one of {', '.join(ROLES)}")
    return Message(
        role=message.role,
        parts=tuple(_part(part) for part in message.parts),
        tool_calls=tuple(
            ToolCall(call.id, call.name, call.arguments) for call in message.tool_calls
        ),
        tool_call_id=message.tool_call_id,
        name=message.name,
        reasoning=message.reasoning,
    )


def _part(part: api.Part) -> str | MediaPart:
    match part.WhichOneof("content"):
        case "text":
            return part.text
        case "image":
            return _media_part(MediaKind.IMAGE, part.image)
        case "video":
            return _media_part(MediaKind.VIDEO, part.video)
        case "document":
            return by_its_format(_media_part(MediaKind.IMAGE, part.document))
    raise InvalidRequest("a part must have a text, an image, a video or a document")


def _media_part(kind: MediaKind, media: api.Media) -> MediaPart:
    kwargs = _fields_beside_source(media)
    kwargs.pop("low_detail", None)
    pages = PageRanges.parse(kwargs.pop("pages")) if media.pages else ALL_PAGES
    with validating(kind):
        time_range = TimeRange(start=kwargs.pop("start", None), end=kwargs.pop("end", None))
        PartKwargs.model_validate(kwargs)
    return MediaPart(kind, _source(media), media.low_detail, kwargs, pages, time_range)


def _fields_beside_source(media: api.Media) -> Json:
    """Each is asked for by name, because ListFields would copy the file too."""
    fields: Json = {"low_detail": True} if media.low_detail else {}
    if media.HasField("min_pixels"):
        fields["min_pixels"] = media.min_pixels
    if media.HasField("max_pixels"):
        fields["max_pixels"] = media.max_pixels
    if media.HasField("fps"):
        fields["fps"] = media.fps
    if media.pages:
        fields["pages"] = media.pages
    if media.HasField("start"):
        fields["start"] = media.start
    if media.HasField("end"):
        fields["end"] = media.end
    return fields


def _source(media: api.Media) -> Source:
    if not media.HasField("frames"):
        return _file(media)
    fps = media.frames.fps if media.frames.HasField("fps") else None
    if fps is not None and not 0.001 <= fps <= 1000:
        raise InvalidRequest(f"frames.fps is {fps}; it must be from 0.001 to 1000")
    for image in media.frames.images:
        if misplaced := _fields_beside_source(image):
            raise InvalidRequest(f"{min(misplaced)} cannot be set on a frame; set it on the video")
    return Frames(tuple(_file(image) for image in media.frames.images), fps)


def _file(media: api.Media) -> File:
    if media.HasField("pixels"):
        return RawImage(media.pixels.width, media.pixels.height, media.pixels.rgb)
    return media.url or media.data
