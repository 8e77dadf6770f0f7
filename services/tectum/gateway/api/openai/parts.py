"""The parts of a message's content."""

from typing import Annotated, Any, Literal

from pydantic import PlainValidator, model_validator

from tectum.gateway.api.openai.objects import NestedObject
from tectum.gateway.request import Json, MediaPart, PartKwargs
from tectum.models.planner import MediaKind
from tectum.runtime.audio import audio_refusal
from tectum.runtime.errors import quoted


class TextPart(NestedObject):
    text: str

    def part(self) -> str:
        return self.text


class RefusalPart(NestedObject):
    refusal: str

    def part(self) -> str:
        return self.refusal


class _WithMediaFields(NestedObject, PartKwargs):
    """Clients write these either on a part or inside its URL object."""

    detail: Literal["auto", "low", "high", "original"] | None = None

    def media_fields(self) -> Json:
        return self.model_dump(include=set(_WithMediaFields.model_fields), exclude_none=True)


class Url(_WithMediaFields):
    url: str

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, given: Any) -> Any:
        return {"url": given} if isinstance(given, str) else given


class ImagePart(_WithMediaFields):
    image_url: Url

    def part(self) -> MediaPart:
        return _media_part(MediaKind.IMAGE, self, self.image_url)


class VideoPart(_WithMediaFields):
    video_url: Url

    def part(self) -> MediaPart:
        return _media_part(MediaKind.VIDEO, self, self.video_url)


def _media_part(kind: MediaKind, part: _WithMediaFields, url: Url) -> MediaPart:
    outer = part.media_fields()
    inner = url.media_fields()
    for name in outer.keys() & inner.keys():
        if outer[name] != inner[name]:
            raise ValueError(f"{name} is {outer[name]}, but {kind}_url.{name} is {inner[name]}")
    fields = outer | inner
    low_detail = fields.pop("detail", None) == "low"
    return MediaPart(kind, url.url, low_detail=low_detail, processor_kwargs=fields)


_MODELS: dict[str, type[TextPart | RefusalPart | ImagePart | VideoPart]] = {
    "text": TextPart,
    "refusal": RefusalPart,
    "image_url": ImagePart,
    "video_url": VideoPart,
}


def _read_part(given: Any) -> str | MediaPart:
    """A tagged union would do the same, but would put its tag in the path of each error."""
    if isinstance(given, str):
        return given
    if refusal := audio_refusal(given):
        raise ValueError(refusal)
    kind = given.get("type") if isinstance(given, dict) else None
    if not isinstance(kind, str) or kind not in _MODELS:
        raise ValueError(f"its type is {quoted(kind)}, and must be one of {', '.join(_MODELS)}")
    return _MODELS[kind].model_validate(given).part()


Part = Annotated[str | MediaPart, PlainValidator(_read_part)]
