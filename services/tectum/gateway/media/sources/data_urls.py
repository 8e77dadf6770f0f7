"""data: URLs. They stay in base64 until decoding, which a file that was seen lately never needs."""

import base64
import binascii
import contextlib
from dataclasses import replace
from urllib.parse import unquote

from tectum.gateway.request import File, Frames, Source
from tectum.runtime.arithmetic import ceil_div
from tectum.runtime.errors import InvalidRequest, quoted

# vLLM's way to send a video as frames: this prefix, and then JPEG files separated by commas.
_FRAME_LIST_PREFIX = "data:video/jpeg;base64,"
_START_BYTES = 2048
MAX_FRAMES = 2**17  # In one list. Six hours at two frames a second are a third of this.


def scheme_of(url: str) -> str:
    # A data: URL can be hundreds of megabytes, so only its beginning is copied here.
    return url[:64].lstrip().partition(":")[0].lower()


def split_frame_list(source: Source) -> Source:
    """A URL that holds a list of frames as those frames, and any other source as it is."""
    if isinstance(source, Frames):
        _check_frame_count(len(source.images))
    prefix_length = len(_FRAME_LIST_PREFIX)
    if not isinstance(source, str) or source[:prefix_length].lower() != _FRAME_LIST_PREFIX:
        return source
    _check_frame_count(source.count(","))
    frames = source[prefix_length:].split(",")
    return Frames(tuple(f"data:;base64,{frame}" for frame in frames))


def without_base64(source: Source) -> Source:
    """Bytes pass between processes without a copy, which text does not."""
    if isinstance(source, Frames):
        return replace(source, images=tuple(_without_base64(image) for image in source.images))
    return _without_base64(source)


def _without_base64(file: File) -> File:
    return file_bytes(file) if isinstance(file, str) and scheme_of(file) == "data" else file


def _check_frame_count(count: int) -> None:
    if count > MAX_FRAMES:
        raise InvalidRequest(f"it is a list of {count} frames, over the limit of {MAX_FRAMES}")


def file_bytes(file: str | bytes) -> bytes:
    """The contents of a fetched file, which is either bytes already or a data: URL."""
    data = _read_data_url(file) if isinstance(file, str) else file
    if not data:
        raise InvalidRequest("the file is empty")
    return data


def file_start(file: str | bytes, nbytes: int = _START_BYTES) -> bytes:
    """By default, enough of it to tell its format by. The rest is not decoded."""
    if isinstance(file, bytes):
        return file[:nbytes]
    header, comma, payload = file[: 2 * nbytes].partition(",")
    if len(file) > 2 * nbytes:  # The cut may fall inside an escape, or a group of four.
        payload = "".join(unquote(payload).split())[:-4]
        payload = payload[: len(payload) // 4 * 4]
    return _read_data_url(header + comma + payload)


def _read_data_url(url: str) -> bytes:
    """Accepts what real clients send: line breaks, percent escapes, either alphabet, no padding."""
    header, comma, payload = url.partition(",")
    is_base64 = header.rstrip().lower().replace("; ", ";").endswith(";base64")
    if not (comma and is_base64):
        raise InvalidRequest(
            f"the URL {quoted(url)} is not supported; send the file as data:TYPE;base64,DATA"
        )
    with contextlib.suppress(ValueError):  # The usual form, which needs no further copies.
        return binascii.a2b_base64(payload, strict_mode=True)
    try:
        if "%" in payload:
            payload = unquote(payload)
        payload = "".join(payload.split()).rstrip("=")
        padded = payload.ljust(4 * ceil_div(len(payload), 4), "=")
        return base64.b64decode(padded, altchars="-_", validate=True)
    except (binascii.Error, ValueError) as error:
        raise InvalidRequest(f"the data URL is not valid base64: {error}") from None
