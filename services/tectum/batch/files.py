"""The two files of `tectum batch`. The output file is also the record of what has been done."""

import codecs
import fcntl
import hashlib
import json
import os
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from tectum.runtime.errors import StartupError, quoted

CHAT_ROUTE, COMPLETION_ROUTE = "/v1/chat/completions", "/v1/completions"
ROUTES = (
    CHAT_ROUTE,
    COMPLETION_ROUTE,
    "/v1/responses",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/v1/embeddings",
    "/v1/rerank",
)
ID_PREFIX = "batch_req_"
_RESULT_START = f'{{"id": "{ID_PREFIX}'.encode()

Json = dict[str, Any]


class StreamedBody(Protocol):
    def __len__(self) -> int: ...

    def __aiter__(self) -> AsyncIterator[bytes]: ...


@dataclass(frozen=True)
class InputLine:
    id: str  # A hash of the text, so the line is recognized after others are added or edited.
    custom_id: object = None
    url: str = ""
    body: bytes | StreamedBody = b""
    problem: str = ""


def read_lines(path: Path) -> Iterator[InputLine]:
    copies: Counter[str] = Counter()
    first_use: dict[str, int] = {}
    for number, text in text_lines(path):
        name = hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:24]
        copies[name] += 1
        yield _parse(f"{ID_PREFIX}{name}_{copies[name]}", number, text, first_use)


def text_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, after its number."""
    with path.open("rb") as file:
        # PowerShell saves files as UTF-16.
        utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    with path.open(encoding="utf-16" if utf16 else "utf-8-sig", errors="surrogateescape") as lines:
        for number, line in enumerate(lines, start=1):
            if text := line.strip():
                yield number, text


def _parse(id: str, number: int, text: str, first_use: dict[str, int]) -> InputLine:
    custom_id = None
    try:
        request = json.loads(text.lstrip("\ufeff").encode())
        if not isinstance(request, dict):
            raise ValueError("it is not a JSON object")
        if not isinstance(request.get("custom_id"), str | int):
            raise ValueError("it has no custom_id")
        custom_id = request["custom_id"]
        url = request.get("url")
        body = request.get("body")
        if first_use.setdefault(repr(custom_id), number) != number:
            raise ValueError(f"its custom_id was used on line {first_use[repr(custom_id)]}")
        method = request.get("method", "POST")
        if str(method).upper() != "POST":
            raise ValueError(f"its method must be 'POST', not {quoted(method)}")
        if url not in ROUTES:
            raise ValueError(f"it must POST to one of {', '.join(ROUTES)}, not to {quoted(url)}")
        if not isinstance(body, dict) or body.get("stream"):
            raise ValueError("its body must be a JSON object that does not ask for a stream")
        return InputLine(id, custom_id, url, json.dumps(body).encode())
    except UnicodeError:
        problem = "it is not UTF-8"
    except json.JSONDecodeError as error:
        problem = f"it is not valid JSON: {error.msg} at column {error.colno}"
    except (ValueError, RecursionError) as error:
        problem = str(error)
    return InputLine(id, custom_id, problem=f"line {number}: {problem}")


class ResultFile:
    def __init__(self, path: Path, on_result: Callable[[Json], None]) -> None:
        """`on_result` gets each result that the file has, and then each that is written."""
        self._on_result = on_result
        self._file = path.open("a+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"another `tectum batch` is writing {path}") from None
        self._file.seek(0)
        line = b"\n"
        for number, line in enumerate(self._file, start=1):
            try:
                on_result(json.loads(line))
            except (ValueError, KeyError, TypeError):
                if _was_cut_off(line):
                    self._file.truncate(self._file.tell() - len(line))
                    return
                if line.strip():
                    raise StartupError(
                        f"line {number} of {path} is not a result, so the file is left alone"
                    ) from None
        if not line.endswith(b"\n"):
            self._file.write(b"\n")

    def write(self, line: InputLine, response: Json | None, error: Json | None) -> None:
        result = {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error}
        self._file.write(json.dumps(result).encode() + b"\n")
        self._file.flush()
        self._on_result(result)

    def close(self) -> None:
        os.fsync(self._file.fileno())
        self._file.close()


def error_message(error: object) -> str:
    return str(error.get("message", error) if isinstance(error, dict) else error)


def _was_cut_off(line: bytes) -> bool:
    """Whether it is the start of a result that a kill interrupted."""
    return not line.endswith(b"\n") and _RESULT_START.startswith(line[: len(_RESULT_START)])
