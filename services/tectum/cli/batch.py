"""`tectum batch`: a file of requests in, a file of results out, in order of completion."""

import argparse
import asyncio
import contextlib
import ssl
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace

import httpx
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from tectum.cli import connect
from tectum.cli.batch_files import InputLine, ResultFile, read_lines
from tectum.client.local_server import LocalServer
from tectum.runtime.addresses import join_address, reachable_host
from tectum.runtime.errors import StartupError
from tectum.runtime.settings import Settings

_RETRY_SECONDS = 1
_MAX_TRIES_WHILE_UNAVAILABLE = 30


def batch(arguments: argparse.Namespace, settings: Settings) -> int:
    if not 1 <= arguments.concurrency <= 4096:
        raise StartupError(f"--concurrency is {arguments.concurrency}; it must be from 1 to 4096")
    with contextlib.ExitStack() as stack:
        try:
            if arguments.input.exists() and not arguments.input.is_file():
                raise StartupError(f"{arguments.input} must be a file, because it is read twice")
            ids = [line.id for line in read_lines(arguments.input)]
            results = stack.enter_context(contextlib.closing(ResultFile(arguments.output)))
        except (OSError, UnicodeError) as error:
            raise StartupError(str(error)) from None
        done = sum(id in results.failed_by_id for id in ids)
        scheme = "https" if arguments.tls or arguments.ca_cert else "http"
        url = f"{scheme}://{join_address(reachable_host(settings.host), settings.port)}"
        if arguments.model and done < len(ids):
            server = stack.enter_context(contextlib.closing(LocalServer(arguments.model, {})))
            url = f"http://{server.http_address}"
            settings = replace(settings, api_key=(server.api_key,))
        http = httpx.AsyncClient(
            base_url=url,
            headers=connect.authorization(settings),
            verify=ssl.create_default_context(cafile=arguments.ca_cert),
            timeout=None,
            limits=httpx.Limits(max_connections=arguments.concurrency),
            trust_env=False,
        )

        progress = Progress(
            *Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)
        )
        task = stack.enter_context(progress).add_task("Answering", total=len(ids), completed=done)
        lines = (
            line for line in read_lines(arguments.input) if line.id not in results.failed_by_id
        )
        asyncio.run(
            _answer_all(lines, http, arguments.concurrency, results, lambda: progress.advance(task))
        )
    failed = sum(results.failed_by_id[id] for id in ids)
    print(
        f"{len(ids) - failed} answered and {failed} failed, in {arguments.output}", file=sys.stderr
    )
    return 0


async def _answer_all(
    lines: Iterator[InputLine],
    http: httpx.AsyncClient,
    concurrency: int,
    results: ResultFile,
    advance: Callable[[], None],
) -> None:
    async def work() -> None:
        for line in lines:
            if line.problem:
                results.write(line, None, {"code": "invalid_line", "message": line.problem})
            else:
                response = await _post(http, line)
                body = response.json()
                answer = {
                    "status_code": response.status_code,
                    "request_id": body.get("id", ""),
                    "body": body,
                }
                results.write(
                    line, answer, None if response.is_success else body.get("error", body)
                )
            advance()

    async with http:
        try:
            await asyncio.gather(*(work() for _ in range(concurrency)))
        except (httpx.TransportError, ValueError) as error:
            raise StartupError(
                f"the server at {http.base_url} did not answer ({error!r}). Start `tectum serve`, "
                "or pass --model; running this again will resume"
            ) from None


async def _post(http: httpx.AsyncClient, line: InputLine) -> httpx.Response:
    """A busy or absent server is not the line's fault, so neither is recorded against it."""
    tries = 0
    while True:
        response = await http.post(
            line.url, content=line.body, headers={"content-type": "application/json"}
        )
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
