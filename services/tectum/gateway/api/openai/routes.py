"""The HTTP routes."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from tectum.gateway.api.calls import Call
from tectum.gateway.api.openai.connection import Connection, Disconnected
from tectum.gateway.api.openai.requests import (
    Body,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
)
from tectum.gateway.api.openai.responses import (
    ChatResponseBuilder,
    CompletionResponseBuilder,
    ResponseBuilder,
)
from tectum.gateway.gateway import Gateway, ServedModel
from tectum.gateway.generation.generation import Generation
from tectum.gateway.output.choices import Delta
from tectum.gateway.request import Json, validating
from tectum.runtime import rpc
from tectum.runtime.errors import NotFound, RequestError, error_body

Handler = Callable[[Gateway, Any, Connection, Call], Coroutine[Any, Any, None]]


def add_routes(app: FastAPI, gateway: Gateway) -> None:
    created = int(time.time())

    def card(model: ServedModel) -> Json:
        details = {"max_model_len": model.max_model_len, "parent": model.parent}
        return {
            "id": model.name,
            "object": "model",
            "created": created,
            "owned_by": "tectum",
        } | details

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [*map(card, gateway.models)]}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> JSONResponse:
        try:
            return JSONResponse(card(gateway.model_named(name)))
        except NotFound as error:
            return JSONResponse(error_body(error.http_status, str(error)), error.http_status)

    @app.get("/version")
    async def own_version() -> Json:
        return {"version": version("tectum")}

    for path, endpoint in {
        "/v1/chat/completions": _Endpoint(gateway, ChatBody, partial(_answer, ChatResponseBuilder)),
        "/v1/completions": _Endpoint(
            gateway, CompletionBody, partial(_answer, CompletionResponseBuilder)
        ),
        "/tokenize": _Endpoint(gateway, TokenizeBody, _tokenize),
        "/detokenize": _Endpoint(gateway, DetokenizeBody, _detokenize),
    }.items():
        app.router.routes.append(Route(path, endpoint, methods=["POST"]))


@dataclass(frozen=True)
class _Endpoint:
    gateway: Gateway
    body_type: type[BaseModel]
    handle: Handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        calls = self.gateway.calls
        connection = Connection(scope, receive, send, calls.max_wait)
        try:
            with calls.open(f"POST {scope['path']}", connection.headers) as call:
                with validating():
                    body = self.body_type.model_validate_json(
                        await connection.read_body(call, calls.admission)
                    )
                answer = self.handle(self.gateway, body, connection, call)
                await _run_together([answer, connection.raise_on_disconnect()], until_first=True)
        except Disconnected:
            pass
        except Exception as cause:
            with contextlib.suppress(RequestError):  # The client may be the one that is stuck.
                await connection.send_error(rpc.report(cause))


async def _tokenize(
    gateway: Gateway, body: TokenizeBody, connection: Connection, call: Call
) -> None:
    with validating():
        request = body.generation_request()
    tokens = await gateway.tokenize(request, call)
    spelled = [*map(gateway.tokenizer.id_to_token, tokens)] if body.return_token_strs else None
    length = gateway.model_named(request.options.model).max_model_len
    await connection.send_json(
        {"count": len(tokens), "max_model_len": length, "tokens": tokens, "token_strs": spelled}
    )


async def _detokenize(
    gateway: Gateway, body: DetokenizeBody, connection: Connection, _: Call
) -> None:
    await connection.send_json({"prompt": await gateway.detokenize(body.model or "", body.tokens)})


async def _answer(
    format_type: type[ResponseBuilder],
    gateway: Gateway,
    body: Body,
    connection: Connection,
    call: Call,
) -> None:
    with validating():
        requests = body.generation_requests()
    generations = [await gateway.prepare(request, call) for request in requests]
    options, usages = requests[0].options, [generation.usage for generation in generations]
    format = format_type(
        call.id,
        options.model or gateway.model_names[0],
        gateway.token_bytes,
        logprobs=options.logprobs is not None,
        token_ids=body.return_token_ids,
        echo=body.echoes,
    )
    running_usage = usages if body.stream_options.continuous_usage_stats else ()
    collected: defaultdict[int, list[Delta]] = defaultdict(list)

    def choice(index: int, deltas: list[Delta]) -> Json:
        return format.choice(index, deltas, generations[index // options.n], streamed=body.stream)

    async def consume(number: int, generation: Generation) -> None:
        async with generation:
            async for deltas in generation:
                fresh = defaultdict[int, list[Delta]](list) if body.stream else collected
                for delta in deltas:
                    fresh[number * options.n + delta.choice].append(delta)
                if body.stream:
                    await connection.send_events(
                        *(format.chunk([choice(*c)], running_usage) for c in fresh.items())
                    )

    await _run_together(consume(*numbered) for numbered in enumerate(generations))
    if not body.stream:
        choices = [choice(*numbered) for numbered in sorted(collected.items())]
        await connection.send_json(format.whole(choices, usages))
        return
    if body.stream_options.include_usage:
        await connection.send_events(format.chunk([], usages))
    await connection.send_events(None)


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
