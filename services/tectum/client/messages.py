"""OpenAI's messages and tools to the API's. Each `path` names an object for the errors about it."""

import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from tectum.client.media import Document, Image, Video, has_pixels
from tectum.protocol.file_data import as_data_url
from tectum.protocol.nested_fields import is_harmless
from tectum.protocol.page_ranges import PageRanges
from tectum.protocol.video_aliases import VIDEO_ALIASES, resolve_video_aliases
from tectum.runtime.audio import audio_refusal
from tectum.runtime.errors import InvalidRequest, quoted
from tectum.v1 import inference_pb2 as api

Json = Mapping[str, Any]

_MESSAGE_FIELDS = (
    "role",
    "content",
    "refusal",
    "reasoning",
    "reasoning_content",
    "name",
    "tool_calls",
    "tool_call_id",
)
_FUNCTION_FIELDS = ("name", "description", "parameters", "strict")
# These may be on a part, or inside its URL object.
_MEDIA_FIELDS = (
    "detail",
    "min_pixels",
    "max_pixels",
    "fps",
    "pages",
    "start",
    "end",
    *VIDEO_ALIASES,
)
_DETAILS = ("auto", "low", "high", "original")
# A part has one of these.
_CONTENT_FIELDS = (
    "text",
    "refusal",
    "image_url",
    "video_url",
    "image_pil",
    "image",
    "video",
    "file",
)
_FILE_SOURCES = ("file_data", "file_url", "file_id")


def to_message(given: Json, path: str) -> api.Message:
    refuse_audio(given, path)
    fields = _fields(given, path, _MESSAGE_FIELDS, required="role")
    parts = to_parts(fields.get("content") or [], f"{path}.content")
    if (refusal := fields.get("refusal")) and api.Part(text=refusal) not in parts:
        parts.append(api.Part(text=refusal))
    reasoning = fields.get("reasoning") or fields.get("reasoning_content")
    if fields.get("reasoning_content") not in (None, "", reasoning):
        raise InvalidRequest(f"{path}: reasoning and reasoning_content differ, so set only one")
    calls = enumerate(fields.get("tool_calls", ()))
    return api.Message(
        role=fields["role"],
        parts=parts,
        tool_calls=[_tool_call(call, f"{path}.tool_calls.{index}") for index, call in calls],
        tool_call_id=fields.get("tool_call_id", ""),
        name=fields.get("name", ""),
        reasoning=reasoning or "",
    )


def to_parts(content: Any, path: str) -> list[api.Part]:
    """Of one part, or of several."""
    is_one = isinstance(content, str | bytes | Mapping) or has_pixels(content)
    parts = content if isinstance(content, Iterable) and not is_one else [content]
    return [_part(part, f"{path}.{index}") for index, part in enumerate(parts)]


def to_tool(given: Json, path: str) -> api.Tool:
    tool = _fields(given, path, ("function", "strict"), required="function")
    function = _fields(tool["function"], f"{path}.function", _FUNCTION_FIELDS, required="name")
    parameters = function.get("parameters")
    return api.Tool(
        name=function["name"],
        description=function.get("description", ""),
        parameters=json.dumps(parameters) if parameters else "",
        strict=function.get("strict", tool.get("strict", False)),
    )


def to_tool_choice(given: str | Json) -> Json:
    """The fields of the API's ToolChoice."""
    if isinstance(given, str):
        return {"mode": f"MODE_{given.upper()}"}
    if given.get("type") != "allowed_tools":
        return {"name": to_tool(given, "tool_choice").name}
    choice = _fields(given, "tool_choice", ("allowed_tools",), required="allowed_tools")
    path = "tool_choice.allowed_tools"
    allowed = _fields(choice["allowed_tools"], path, ("mode", "tools"), required="tools")
    mode = allowed.get("mode", "auto")
    tools = enumerate(allowed["tools"])
    names = [to_tool(tool, f"{path}.tools.{index}").name for index, tool in tools]
    if not names:  # To the API, an empty list allows every tool.
        if mode == "required":
            raise InvalidRequest(f"tool_choice asks for a call, but {path}.tools is empty")
        mode = "none"
    return {"mode": f"MODE_{mode.upper()}", "allowed_tools": names}


def refuse_audio(given: object, path: str) -> None:
    if refusal := audio_refusal(given):
        raise InvalidRequest(f"{path}: {refusal}")


def _tool_call(given: Json, path: str) -> api.ToolCall:
    call = _fields(given, path, ("id", "function"), required="function")
    function = _fields(call["function"], f"{path}.function", ("name", "arguments"), required="name")
    return api.ToolCall(id=call.get("id", ""), **function)


def _part(given: Any, path: str) -> api.Part:
    refuse_audio(given, path)
    match given:
        case str():
            return api.Part(text=given)
        case Image() | Video() | Document():
            return given.part()
        case _ if has_pixels(given):
            return Image(given).part()
        case Mapping() if name := _content_field(given):
            if name in ("text", "refusal"):
                return api.Part(text=_fields(given, path, (name,), required=name)[name])
            return _media_part(given, name, path)
    raise InvalidRequest(
        f"{path} is {quoted(given)}, which is not text, an image, a video or a file"
    )


def _content_field(part: Json) -> str | None:
    """The one that the part's type names, or else the first that is filled in."""
    present = [name for name in _CONTENT_FIELDS if part.get(name) is not None]
    if part.get("type") in present:
        return str(part["type"])
    return next((name for name in present if not is_harmless(name, part[name])), None)


def _media_part(given: Json, name: str, path: str) -> api.Part:
    options = _fields(given, path, (name, *_MEDIA_FIELDS), required=name)
    source = options.pop(name)
    if name in ("image_url", "video_url"):
        url = {"url": source} if isinstance(source, str) else source
        inner = _fields(url, f"{path}.{name}", ("url", *_MEDIA_FIELDS), required="url")
        media = api.Media(url=inner.pop("url"))
        _merge_options(options, inner, path, name)
        part = api.Part(image=media) if name == "image_url" else api.Part(video=media)
    elif name == "file":
        inner = _fields(source, f"{path}.file", (*_FILE_SOURCES, "filename", *_MEDIA_FIELDS))
        part = api.Part(document=api.Media(url=_take_file_url(inner, f"{path}.file")))
        _merge_options(options, inner, path, name)
    elif name == "video":
        part = Video(source).part()
        # As in Qwen's own tools, the fps beside a list of frames is the rate that they have.
        if part.video.HasField("frames") and "fps" in options:
            part.video.frames.fps = options.pop("fps")
    else:
        part = Image(source).part()
    ((_, own_media),) = part.ListFields()
    _set_options(own_media, options, path)
    return part


def _take_file_url(file: dict[str, Any], path: str) -> str:
    """Takes the fields that name the file out of `file`."""
    given = {name: url for name in _FILE_SOURCES if (url := file.pop(name, ""))}
    filename = file.pop("filename", "")
    if len(given) != 1:
        raise InvalidRequest(f"{path}: set exactly one of file_data, file_url and file_id")
    ((name, url),) = given.items()
    return as_data_url(url, filename) if name == "file_data" else str(url)


def _merge_options(options: dict[str, Any], inner: Json, path: str, name: str) -> None:
    for key, value in inner.items():
        if options.setdefault(key, value) != value:
            raise InvalidRequest(f"{path}: {key} is {options[key]}, but {name}.{key} is {value}")


def _set_options(media: api.Media, options: dict[str, Any], path: str) -> None:
    detail = options.pop("detail", "auto")
    if detail not in _DETAILS:
        raise InvalidRequest(
            f"{path}: detail is {quoted(detail)}, and must be one of {', '.join(_DETAILS)}"
        )
    try:
        resolve_video_aliases(options)
    except ValueError as error:
        raise InvalidRequest(f"{path}: {error}") from None
    if "pages" in options:
        options["pages"] = str(PageRanges.parse(options["pages"]))
    try:
        media.MergeFrom(api.Media(low_detail=detail == "low", **options))
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"{path}: {quoted(options)} cannot be sent: {error}") from None


def _fields(given: Any, path: str, known: Collection[str], *, required: str = "") -> dict[str, Any]:
    """The known fields that are not None. Any other is refused, unless it is harmless."""
    if not isinstance(given, Mapping):
        raise InvalidRequest(f"{path} is {quoted(given)}, which is not a mapping")
    for name, value in given.items():
        if name not in known and not is_harmless(name, value):
            raise InvalidRequest(f"{path}.{name} is not supported")
    if required and given.get(required) is None:
        raise InvalidRequest(f"{path}.{required} is required")
    return {name: given[name] for name in known if given.get(name) is not None}
