"""The `file_data` of OpenAI's `file` part, which the HTTP API and the Python client both read."""

import mimetypes

_ENOUGH_CHARACTERS = 64  # For a scheme or a suffix. The rest can be hundreds of megabytes.


def as_data_url(file_data: str, filename: str) -> str:
    """Clients send either a data: URL or bare base64, whose type only the file's name tells."""
    if file_data[:_ENOUGH_CHARACTERS].lstrip().lower().startswith("data:"):
        return file_data
    media_type, _ = mimetypes.guess_type("./" + filename[-_ENOUGH_CHARACTERS:])
    return f"data:{media_type or ''};base64,{file_data}"
