"""`tectum batch`: a file of requests to a file of results, or a folder to a table."""

import argparse
import asyncio
import contextlib
import json
import mimetypes
import ssl
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import httpx
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from tectum.batch.files import Json
from tectum.batch.folder import FileQuestion
from tectum.batch.jobs import BatchJob, RequestFileJob, TableJob
from tectum.batch.sender import send_all
from tectum.cli import connect
from tectum.cli.console import printable
from tectum.cli.schemas import asking_for, read_schema
from tectum.client.closed_schemas import closed
from tectum.client.local_server import LocalServer
from tectum.protocol.page_ranges import PageRanges
from tectum.runtime.addresses import join_address, reachable_host
from tectum.runtime.errors import InvalidRequest, StartupError, quoted
from tectum.runtime.settings import Settings

_ERRORS_SHOWN = 3
_FOR_TABLES = ("pages", "max_tokens", "extra_body")
# A table has one answer for each file, to a question that the command writes.
_NOT_EXTRA = ("messages", "stream", "n")


def batch(arguments: argparse.Namespace, settings: Settings) -> int:
    if not 1 <= arguments.concurrency <= 4096:
        raise StartupError(f"--concurrency is {arguments.concurrency}; it must be from 1 to 4096")
    try:
        with contextlib.closing(_job(arguments)) as job:
            _answer(job, arguments, settings)
    except (OSError, UnicodeError) as error:
        raise StartupError(str(error)) from None
    errors = job.errors()
    for message in errors[:_ERRORS_SHOWN]:
        print(printable(message), file=sys.stderr)
    answered = len(job.ids) - len(errors)
    print(f"{answered} answered and {len(errors)} failed, in {arguments.output}", file=sys.stderr)
    return 0 if answered else 1


def _job(arguments: argparse.Namespace) -> BatchJob:
    inputs = [arguments.input, *arguments.more_inputs]
    if arguments.prompt or arguments.schema:
        schema = read_schema(arguments.schema) if arguments.schema else None
        own_files = [Path(arguments.schema).expanduser()] if schema is not None else []
        return TableJob(inputs, arguments.output, _question(arguments, schema), schema, own_files)
    media_type = mimetypes.guess_type(f"./{arguments.input.name}")[0] or ""
    is_media = media_type.startswith(("image/", "video/", "application/pdf"))
    has_table_flags = any(vars(arguments)[name] is not None for name in _FOR_TABLES)
    if is_media or has_table_flags or len(inputs) > 1 or arguments.input.is_dir():
        raise StartupError("to make a table of files, say what to ask with --prompt or --schema")
    return RequestFileJob(arguments.input, arguments.output)


def _question(arguments: argparse.Namespace, schema: Json | None) -> FileQuestion:
    texts = [arguments.prompt] if arguments.prompt else []
    fields: Json = {"temperature": 0, "max_tokens": arguments.max_tokens}
    if schema is not None:
        texts.append(asking_for(schema))
        fields["response_format"] = {
            "type": "json_schema",
            "json_schema": {"schema": closed(schema)},
        }
    try:
        pages = "" if arguments.pages is None else str(PageRanges.parse(arguments.pages))
    except InvalidRequest as error:
        raise StartupError(f"--{error}") from None
    return FileQuestion("\n".join(texts), fields | _extra_fields(arguments.extra_body), pages)


def _extra_fields(text: str | None) -> Json:
    try:
        fields = json.loads(text or "{}")
    except ValueError as error:
        raise StartupError(f"--extra-body {quoted(text)} is not valid JSON: {error}") from None
    if not isinstance(fields, dict) or fields.keys() & _NOT_EXTRA:
        raise StartupError(f"--extra-body must be a JSON object without {', '.join(_NOT_EXTRA)}")
    return fields


def _answer(job: BatchJob, arguments: argparse.Namespace, settings: Settings) -> None:
    copies = Counter(job.ids)
    done = sum(map(job.is_done, job.ids))
    scheme = "https" if arguments.tls or arguments.ca_cert else "http"
    url = f"{scheme}://{join_address(reachable_host(settings.host), settings.port)}"
    with contextlib.ExitStack() as stack:
        if arguments.model and done < len(job.ids):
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
        stack.enter_context(progress)
        task = progress.add_task("Answering", total=len(job.ids), completed=done)
        asyncio.run(
            send_all(
                job, http, arguments.concurrency, lambda id: progress.advance(task, copies[id])
            )
        )
