"""From a part's URL to the bytes of its file."""

import base64
import binascii

from tectum.runtime.errors import InvalidRequest, quoted


def read_source(source: str | bytes) -> bytes:
    data = _read_data_url(source) if isinstance(source, str) else source
    if not data:
        raise InvalidRequest("the file is empty")
    return data


def _read_data_url(url: str) -> bytes:
    header, comma, payload = url.partition(",")
    header = header.strip().lower()
    if not (comma and header.startswith("data:") and header.endswith(";base64")):
        raise InvalidRequest(
            f"the URL {quoted(url)} is not supported; send the file as data:TYPE;base64,DATA"
        )
    try:
        payload = "".join(payload.split()).rstrip("=")
        return base64.b64decode(payload + "=" * (-len(payload) % 4), altchars="-_", validate=True)
    except (binascii.Error, ValueError) as error:
        raise InvalidRequest(f"the data URL is not valid base64: {error}") from None
