"""The parts of a message's content."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator, StrictInt

from tectum.gateway.api.http.objects import NestedObject, any_of_types, model_of
from tectum.gateway.media.sources.data_urls import scheme_of
from tectum.gateway.media.sources.files import by_its_format
from tectum.gateway.request import Json, MediaPart, PartKwargs, TimeRange
from tectum.models.planner import MediaKind
from tectum.protocol.file_data import as_data_url
from tectum.protocol.page_ranges import ALL_PAGES, PageRanges
from tectum.protocol.video_aliases import resolve_video_aliases
from tectum.runtime.audio import audio_refusal
from tectum.runtime.errors import InvalidRequest, quoted


class ContentPart(NestedObject):
    def part(self) -> str | MediaPart:
        raise NotImplementedError


class TextPart(ContentPart):
    text: str

    def part(self) -> str:
        return self.text


class RefusalPart(ContentPart):
    refusal: str

    def part(self) -> str:
        return self.refusal


class WithMediaFields(ContentPart, PartKwargs):
    """Clients write these either on a part or inside the object that has its URL."""

    detail: Literal["auto", "low", "high", "original"] | None = None
    pages: str | StrictInt | list[StrictInt] | None = None
    start: float | None = Field(default=None, ge=0)
    end: float | None = Field(default=None, ge=0)
    # qwen-vl-utils' names for those two.
    video_start: float | None = Field(default=None, ge=0)
    video_end: float | None = Field(default=None, ge=0)

    def media_part(
        self, kind: MediaKind, url: str, inner: "WithMediaFields | None" = None, path: str = ""
    ) -> MediaPart:
        """`path` is the name of the field that holds `inner`."""
        fields = self._media_fields()
        for name, value in (inner._media_fields() if inner else {}).items():
            if fields.setdefault(name, value) != value:
                raise ValueError(f"{name} is {fields[name]}, but {path}.{name} is {value}")
        low_detail = fields.pop("detail", None) == "low"
        pages = PageRanges.parse(fields.pop("pages")) if "pages" in fields else ALL_PAGES
        time_range = TimeRange(start=fields.pop("start", None), end=fields.pop("end", None))
        return MediaPart(kind, url, low_detail, fields, pages, time_range)

    def _media_fields(self) -> Json:
        fields = self.model_dump(include=set(WithMediaFields.model_fields), exclude_none=True)
        resolve_video_aliases(fields)
        return fields


class Url(WithMediaFields):
    url: str


def _as_url_object(given: Any) -> Any:
    return {"url": given} if isinstance(given, str) else given


UrlOrText = Annotated[Url, BeforeValidator(_as_url_object, json_schema_input_type=str | Url)]


class ImagePart(WithMediaFields):
    image_url: UrlOrText

    def part(self) -> MediaPart:
        return self.media_part(MediaKind.IMAGE, self.image_url.url, self.image_url, "image_url")


class VideoPart(WithMediaFields):
    video_url: UrlOrText

    def part(self) -> MediaPart:
        return self.media_part(MediaKind.VIDEO, self.video_url.url, self.video_url, "video_url")


class AttachedFile(WithMediaFields):
    """The Responses API has this as a part of its own."""

    file_data: str = ""
    file_url: str = ""
    file_id: str = ""
    filename: str = ""

    def part(self) -> str | MediaPart:
        return by_its_format(self.media_part(MediaKind.IMAGE, self.url()))

    def url(self) -> str:
        if sum(map(bool, (self.file_data, self.file_url, self.file_id))) != 1:
            raise ValueError("set exactly one of file_data, file_url and file_id")
        if self.file_data:
            return as_data_url(self.file_data, self.filename)
        return self.file_url or upload_url(self.file_id)


class FilePart(WithMediaFields):
    file: AttachedFile

    def part(self) -> str | MediaPart:
        return by_its_format(self.media_part(MediaKind.IMAGE, self.file.url(), self.file, "file"))


def upload_url(file_id: str) -> str:
    if scheme_of(file_id) != "upload":
        raise ValueError(
            f"file_id is {quoted(file_id)}, but there is no route for files here; send the file "
            "itself, or the URL that gRPC's Upload gave for it"
        )
    return file_id


def read_by_type(models: Mapping[str, type[ContentPart]]) -> PlainValidator:
    """A tagged union would do the same, but would put its tag in the path of each error."""

    def read_part(given: Any) -> str | MediaPart:
        if isinstance(given, str):
            return given
        if refusal := audio_refusal(given):
            raise ValueError(refusal)
        try:
            return model_of(given, models).model_validate(given).part()
        except InvalidRequest as error:
            raise ValueError(str(error)) from None  # pydantic then adds the part's path.

    return PlainValidator(read_part, json_schema_input_type=str | any_of_types(models))


CHAT_PARTS: Mapping[str, type[ContentPart]] = {
    "text": TextPart,
    "refusal": RefusalPart,
    "image_url": ImagePart,
    "video_url": VideoPart,
    "file": FilePart,
}
Part = Annotated[str | MediaPart, read_by_type(CHAT_PARTS)]
