"""A file that a client attaches without saying what it is: a document, a video, or plain text."""

from dataclasses import replace

from tectum.gateway.media.sources.data_urls import file_bytes, file_start, scheme_of
from tectum.gateway.request import MediaPart, refuse_time_range
from tectum.models.planner import MediaKind
from tectum.protocol.page_ranges import ALL_PAGES
from tectum.runtime.errors import InvalidRequest, quoted
from tectum.runtime.file_formats import VIDEO_FORMATS, format_name, is_pdf

_TEXT_TYPES = ("text/", "application/json", "application/xml", "application/yaml")
_TEXT_FORMATS = (None, "HTML", "XML", "JSON")
_LONGEST_TYPE = 256


def by_its_format(part: MediaPart) -> str | MediaPart:
    """A file that is yet to be fetched stays what it came as: a document, or an image."""
    file = part.source
    if not (isinstance(file, bytes) or (isinstance(file, str) and scheme_of(file) == "data")):
        return part
    start = file_start(file)
    if is_pdf(start):
        return part
    found = format_name(start)
    header = file[:_LONGEST_TYPE] if isinstance(file, str) else ""
    declared = header.lower().partition(":")[2].lstrip()
    if found in VIDEO_FORMATS or (found is None and declared.startswith("video/")):
        return replace(part, kind=MediaKind.VIDEO)
    # Text has no signature, and may begin with the two letters that make up some format's.
    if declared.startswith(_TEXT_TYPES) and (found in _TEXT_FORMATS or b"\0" not in start):
        return _text_of(part, file_bytes(file))
    return part


def _text_of(part: MediaPart, data: bytes) -> str:
    if part.pages != ALL_PAGES:
        raise InvalidRequest(f"pages is {quoted(str(part.pages))}, but a text file has no pages")
    refuse_time_range(part.time_range, "a text file")
    try:
        return data.decode("utf-8-sig")
    except UnicodeError as error:
        raise InvalidRequest(f"the text file must be saved as UTF-8: {error}") from None
