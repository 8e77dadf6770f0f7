"""--replay: a user's own requests, from a file in the format of `tectum batch`."""

import json
import secrets
from collections.abc import Iterator
from pathlib import Path

from tectum.batch.files import CHAT_ROUTE, COMPLETION_ROUTE, text_lines
from tectum.bench.workloads import BenchRequest
from tectum.runtime.errors import StartupError, quoted


def read_requests(path: Path, output_tokens: int) -> list[BenchRequest]:
    """A line may also be a bare body. One that sets no limit on its answer gets `output_tokens`."""
    requests = []
    try:
        for number, text in text_lines(path):
            try:
                requests.append(_request(json.loads(text.lstrip("\ufeff").encode()), output_tokens))
            except (ValueError, RecursionError) as error:
                raise StartupError(f"{path}, line {number}: {error} (--replay)") from None
    except (OSError, UnicodeError) as error:
        raise StartupError(f"{error} (--replay)") from None
    if not requests:
        raise StartupError(f"{path} has no requests (--replay)")
    return requests


def replayed(requests: list[BenchRequest]) -> Iterator[BenchRequest]:
    """Each pass has its own cache_salt, so it finds nothing that an earlier pass has cached."""
    while True:
        salt = secrets.token_hex(8)
        for request in requests:
            own_salt = request.body.get("cache_salt") or ""
            yield BenchRequest(request.route, request.body | {"cache_salt": f"{own_salt}{salt}"})


def _request(line: object, output_tokens: int) -> BenchRequest:
    body = line.get("body", line) if isinstance(line, dict) else None
    if not (isinstance(line, dict) and isinstance(body, dict)):
        raise ValueError("it must be a JSON object")
    route = line.get("url", CHAT_ROUTE if "messages" in body else COMPLETION_ROUTE)
    if route not in (CHAT_ROUTE, COMPLETION_ROUTE):
        raise ValueError(f"only {CHAT_ROUTE} and {COMPLETION_ROUTE} are timed, not {quoted(route)}")
    if not (body.get("max_tokens") or body.get("max_completion_tokens")):
        body = body | {"max_tokens": output_tokens}
    return BenchRequest(route, body)
