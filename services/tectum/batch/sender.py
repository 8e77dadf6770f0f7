"""Sends a batch's requests, and tries again while the server is busy."""

import asyncio
from collections.abc import Callable

import httpx

from tectum.batch.files import InputLine, Json
from tectum.batch.jobs import BatchJob
from tectum.runtime.errors import StartupError
from tectum.runtime.tasks import run_all

_RETRY_SECONDS = 1
_MAX_TRIES_WHILE_UNAVAILABLE = 30


async def send_all(
    job: BatchJob, http: httpx.AsyncClient, concurrency: int, advance: Callable[[str], None]
) -> None:
    """`advance` is told the id of each request that has its result."""
    lines = job.unsent()

    async def work() -> None:
        for line in lines:
            job.record(line, *await _result_of(http, line))
            advance(line.id)

    async with http:
        try:
            await run_all(work() for _ in range(concurrency))
        except (httpx.TransportError, ValueError) as error:
            raise StartupError(
                f"the server at {http.base_url} did not answer ({error!r}). Start `tectum serve`, "
                "or pass --model; running this again will resume"
            ) from None


async def _result_of(http: httpx.AsyncClient, line: InputLine) -> tuple[Json | None, Json | None]:
    """The response and the error, as OpenAI's batch format has them."""
    if line.problem:
        return None, {"code": "invalid_line", "message": line.problem}
    try:
        response = await _post(http, line)
    except OSError as error:  # The network's errors are httpx's own, so this is the file's.
        return None, {"code": "invalid_line", "message": f"cannot read it: {error}"}
    body = response.json()
    answer = {"status_code": response.status_code, "request_id": body.get("id", ""), "body": body}
    return answer, None if response.is_success else body.get("error", body)


async def _post(http: httpx.AsyncClient, line: InputLine) -> httpx.Response:
    """A busy or absent server is not the line's fault, so neither is recorded against it."""
    headers = {"content-type": "application/json", "content-length": str(len(line.body))}
    tries = 0
    while True:
        response = await http.post(line.url, content=line.body, headers=headers)
        if response.status_code == 401:
            raise StartupError(response.json()["error"]["message"])
        if response.status_code not in (429, 503):
            return response
        if response.status_code == 503:
            tries += 1
        if tries >= _MAX_TRIES_WHILE_UNAVAILABLE:
            raise httpx.ReadError(response.json()["error"]["message"])
        asked = response.headers.get("retry-after", "")
        await asyncio.sleep(int(asked) if asked.isdecimal() else _RETRY_SECONDS)
