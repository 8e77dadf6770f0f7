"""--schema: a JSON schema, or the name of a file that holds one."""

import json
from pathlib import Path
from typing import Any

from tectum.runtime.errors import StartupError, quoted


def read_schema(given: str) -> dict[str, Any]:
    try:
        # Given bytes, the parser tells UTF-16 and a byte order mark by itself.
        text = given if given.lstrip().startswith("{") else Path(given).expanduser().read_bytes()
        schema = json.loads(text)
    except OSError as error:
        raise StartupError(f"cannot read --schema {quoted(given)}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise StartupError(f"--schema {quoted(given)} is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise StartupError(f"--schema {quoted(given)} must be a JSON object")
    return schema


def asking_for(schema: dict[str, Any]) -> str:
    """The server binds the answer to a schema, but does not show it to the model."""
    return f"Answer in JSON that follows this schema: {json.dumps(schema, ensure_ascii=False)}"
