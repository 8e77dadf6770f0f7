"""The HTTP routes. They speak ASGI directly, to hold the status back until the first token."""

import asyncio
import codecs
import contextlib
import json
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from tectum.gateway.gateway import Gateway
from tectum.gateway.generation import Delta, Generation
from tectum.gateway.openai.requests import Body, ChatBody, CompletionBody
from tectum.gateway.openai.responses import ChatFormat, CompletionFormat, Format, Json
from tectum.gateway.request import validating
from tectum.runtime import rpc
from tectum.runtime.errors import Overloaded, RequestError, error_body

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]


def add_routes(app: FastAPI, gateway: Gateway) -> None:
    created = int(time.time())

    @app.get("/v1/models")
    async def models() -> Json:
        model = {"id": gateway.model_name, "object": "model", "created": created}
        details = {"owned_by": "tectum", "max_model_len": gateway.max_model_len}
        return {"object": "list", "data": [model | details]}

    for path, endpoint in [
        ("/v1/chat/completions", _Endpoint(gateway, ChatBody, ChatFormat)),
        ("/v1/completions", _Endpoint(gateway, CompletionBody, CompletionFormat)),
    ]:
        app.router.routes.append(Route(path, endpoint, methods=["POST"]))


class _Disconnected(RequestError):
    code = "CANCELLED"


class _Connection:
    def __init__(self, gateway: Gateway, scope: Scope, receive: Receive, send: Send) -> None:
        self._gateway = gateway
        self._scope, self._receive, self._send = scope, receive, send
        self._streaming = False

    async def read_body(self, count_bytes: Callable[[int], None]) -> bytearray:
        declared = Headers(scope=self._scope).get("content-length", "")
        self._gateway.admission.check_size(int(declared) if declared.isdecimal() else 0)
        body = bytearray()
        while True:
            message = await self._gateway.with_client(self._receive())
            if message["type"] == "http.disconnect":
                raise _Disconnected
            count_bytes(len(message["body"]))
            body += message["body"]
            if not message.get("more_body"):
                return body.removeprefix(codecs.BOM_UTF8)  # Windows editors save JSON with one.

    async def raise_on_disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        raise _Disconnected

    async def send_json(self, body: Json, status: int = 200, **headers: str) -> None:
        response = JSONResponse(body, status, {k.replace("_", "-"): v for k, v in headers.items()})
        await self._gateway.with_client(response(self._scope, self._receive, self._send))

    async def send_event(self, data: Json | None) -> None:
        """Send a server-sent event. None ends the stream."""
        if not self._streaming:
            self._streaming = True
            await self._send(
                {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
            )
        # ASCII only: some clients also split lines at Unicode's separators.
        text = "[DONE]" if data is None else json.dumps(data, separators=(",", ":"))
        message = {"body": f"data: {text}\n\n".encode(), "more_body": data is not None}
        await self._gateway.with_client(self._send({"type": "http.response.body", **message}))

    async def send_error(self, error: RequestError) -> None:
        body = error_body(error.http_status, str(error))
        if self._streaming:
            await self.send_event(body)
            await self.send_event(None)
        elif isinstance(error, Overloaded):
            await self.send_json(body, error.http_status, retry_after="1")
        else:
            await self.send_json(body, error.http_status)


@dataclass(frozen=True)
class _Endpoint:
    gateway: Gateway
    body_type: type[Body]
    format_type: type[Format]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = _Connection(self.gateway, scope, receive, send)
        try:
            with self.gateway.call() as count_bytes:
                with validating():
                    body = self.body_type.model_validate_json(
                        await connection.read_body(count_bytes)
                    )
                answer = self._answer(body, connection)
                await _run_together([answer, connection.raise_on_disconnect()], until_first=True)
        except _Disconnected:
            pass
        except Exception as cause:
            with contextlib.suppress(RequestError):  # The client may be the one that is stuck.
                await connection.send_error(rpc.report(cause))

    async def _answer(self, body: Body, connection: _Connection) -> None:
        with validating():
            requests = body.generation_requests()
        generations = [await self.gateway.prepare(request) for request in requests]
        options, usages = requests[0].options, [generation.usage for generation in generations]
        format = self.format_type(
            self.gateway.model_name,
            self.gateway.tokenizer,
            logprobs=options.logprobs is not None,
            token_ids=body.return_token_ids,
        )
        collected: defaultdict[int, list[Delta]] = defaultdict(list)

        def choice(index: int, deltas: list[Delta]) -> Json:
            prompt_token_ids = generations[index // options.n].prompt_token_ids
            return format.choice(index, deltas, prompt_token_ids, streamed=body.stream)

        async def consume(number: int, generation: Generation) -> None:
            async with generation:
                async for delta in generation:
                    index = number * options.n + delta.choice
                    if body.stream:
                        await connection.send_event(format.chunk(choice(index, [delta])))
                    else:
                        collected[index].append(delta)

        await _run_together(consume(*numbered) for numbered in enumerate(generations))
        if not body.stream:
            choices = [choice(*numbered) for numbered in sorted(collected.items())]
            await connection.send_json(format.whole(choices, usages))
            return
        if body.stream_options.include_usage:
            await connection.send_event(format.usage_chunk(usages))
        await connection.send_event(None)


async def _run_together(
    jobs: Iterable[Coroutine[Any, Any, None]], *, until_first: bool = False
) -> None:
    """Run jobs until all have ended, or the first has, or one raises. Then cancel the rest."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(
            tasks, return_when=asyncio.FIRST_COMPLETED if until_first else asyncio.FIRST_EXCEPTION
        )
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    outcomes = [task.exception() for task in tasks if task in done]
    for error in outcomes[:1] if until_first else outcomes:
        if error:
            raise error
