"""data: URLs. They stay in base64 until decoding, which a file that was seen lately never needs."""

import base64
import binascii
from urllib.parse import unquote

from tectum.runtime.arithmetic import ceil_div
from tectum.runtime.errors import InvalidRequest, quoted


def file_bytes(file: str | bytes) -> bytes:
    """The contents of a fetched file, which is either bytes already or a data: URL."""
    data = _read_data_url(file) if isinstance(file, str) else file
    if not data:
        raise InvalidRequest("the file is empty")
    return data


def _read_data_url(url: str) -> bytes:
    """Accepts what real clients send: line breaks, percent escapes, either alphabet, no padding."""
    header, comma, payload = url.partition(",")
    is_base64 = header.rstrip().lower().replace("; ", ";").endswith(";base64")
    if not (comma and is_base64):
        raise InvalidRequest(
            f"the URL {quoted(url)} is not supported; send the file as data:TYPE;base64,DATA"
        )
    try:
        if "%" in payload:
            payload = unquote(payload)
        payload = "".join(payload.split()).rstrip("=")
        padded = payload.ljust(4 * ceil_div(len(payload), 4), "=")
        return base64.b64decode(padded, altchars="-_", validate=True)
    except (binascii.Error, ValueError) as error:
        raise InvalidRequest(f"the data URL is not valid base64: {error}") from None
