"""The HTTP routes."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from tectum.gateway.api.admission import Admission
from tectum.gateway.api.openai.connection import Connection, Disconnected
from tectum.gateway.api.openai.requests import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GenerationBody,
    TokenizeBody,
)
from tectum.gateway.api.openai.responses import ChatResponseBuilder, CompletionResponseBuilder
from tectum.gateway.context import RequestContext
from tectum.gateway.gateway import Gateway, ServedModel
from tectum.gateway.generation.generation import Generation
from tectum.gateway.output.choices import Delta
from tectum.gateway.request import Json, validating
from tectum.runtime import rpc
from tectum.runtime.errors import NotFound, RequestError, error_body

Handler = Callable[[Gateway, Any, Connection, RequestContext], Coroutine[Any, Any, None]]


def add_routes(app: FastAPI, gateway: Gateway, admission: Admission, max_wait: float) -> None:
    created = int(time.time())

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [_model_card(model, created) for model in gateway.models]}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> JSONResponse:
        try:
            return JSONResponse(_model_card(gateway.model_named(name), created))
        except NotFound as error:
            return JSONResponse(error_body(error.http_status, str(error)), error.http_status)

    @app.get("/version")
    async def own_version() -> Json:
        return {"version": version("tectum")}

    posts: list[tuple[str, type[BaseModel], Handler]] = [
        ("/v1/chat/completions", ChatBody, _generate),
        ("/v1/completions", CompletionBody, _generate),
        ("/tokenize", TokenizeBody, _tokenize),
        ("/detokenize", DetokenizeBody, _detokenize),
    ]
    for path, body_type, handler in posts:
        endpoint = _PostEndpoint(body_type, handler, gateway, admission, max_wait)
        app.router.routes.append(Route(path, endpoint, methods=["POST"]))


@dataclass(frozen=True)
class _PostEndpoint:
    """Admits a call, reads and parses its body, and runs its handler until the client leaves."""

    body_type: type[BaseModel]
    handler: Handler
    gateway: Gateway
    admission: Admission
    max_wait: float

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = Connection(scope, receive, send, self.max_wait)
        try:
            with self.admission.admit(f"POST {scope['path']}", connection.headers) as context:
                self.admission.check_size(connection.declared_length)
                with validating():
                    body = self.body_type.model_validate_json(
                        await connection.read_body(context.count_bytes)
                    )
                await _run_until_first_ends(
                    self.handler(self.gateway, body, connection, context),
                    connection.raise_on_disconnect(),
                )
        except Disconnected:
            pass
        except Exception as cause:
            # Sending the error times out too if it was the client that stopped reading.
            with contextlib.suppress(RequestError):
                await connection.send_error(rpc.report(cause))


async def _generate(
    gateway: Gateway, body: GenerationBody, connection: Connection, context: RequestContext
) -> None:
    """A completion body may hold several prompts. Choices are numbered across all of them."""
    with validating():
        requests = body.generation_requests()
    generations = [await gateway.prepare(request, context) for request in requests]
    options = requests[0].options
    usages = [generation.usage for generation in generations]
    builder_type = ChatResponseBuilder if isinstance(body, ChatBody) else CompletionResponseBuilder
    builder = builder_type(
        context.id,
        options.model or gateway.model_names[0],
        gateway.token_bytes,
        stream=body.stream,
        logprobs=options.logprobs is not None,
        token_ids=body.return_token_ids,
        echo=isinstance(body, CompletionBody) and body.echo,
    )
    usages_in_chunks = usages if body.stream_options.continuous_usage_stats else ()
    collected: defaultdict[int, list[Delta]] = defaultdict(list)

    async def stream(generation: Generation, first_index: int) -> None:
        async with generation:
            async for deltas in generation:
                by_index: defaultdict[int, list[Delta]] = defaultdict(list)
                for delta in deltas:
                    by_index[first_index + delta.choice].append(delta)
                chunks = [
                    builder.chunk([builder.choice(index, new, generation)], usages_in_chunks)
                    for index, new in by_index.items()
                ]
                await connection.send_events(chunks)

    async def collect(generation: Generation, first_index: int) -> None:
        async with generation:
            async for deltas in generation:
                for delta in deltas:
                    collected[first_index + delta.choice].append(delta)

    consume = stream if body.stream else collect
    await _run_all(
        *(consume(generation, number * options.n) for number, generation in enumerate(generations))
    )
    if body.stream:
        if body.stream_options.include_usage:
            await connection.send_events([builder.chunk([], usages)])
        await connection.send_events([], done=True)
    else:
        choices = [
            builder.choice(index, collected[index], generations[index // options.n])
            for index in sorted(collected)
        ]
        await connection.send_json(builder.full_response(choices, usages))


async def _tokenize(
    gateway: Gateway, body: TokenizeBody, connection: Connection, context: RequestContext
) -> None:
    with validating():
        request = body.generation_request()
    token_ids = await gateway.tokenize(request, context)
    token_strs = None
    if body.return_token_strs:
        token_strs = [gateway.tokenizer.id_to_token(token_id) for token_id in token_ids]
    await connection.send_json(
        {
            "count": len(token_ids),
            "max_model_len": gateway.model_named(request.options.model).max_model_len,
            "tokens": token_ids,
            "token_strs": token_strs,
        }
    )


async def _detokenize(
    gateway: Gateway, body: DetokenizeBody, connection: Connection, _: RequestContext
) -> None:
    await connection.send_json({"prompt": await gateway.detokenize(body.model or "", body.tokens)})


def _model_card(model: ServedModel, created: int) -> Json:
    return {
        "id": model.name,
        "object": "model",
        "created": created,
        "owned_by": "tectum",
        "max_model_len": model.max_model_len,
        "parent": model.parent,
    }


async def _run_all(*coroutines: Coroutine[Any, Any, None]) -> None:
    """Run all of them to their ends. If one raises, cancel the rest and raise its error."""
    for error in await _run_together(coroutines, asyncio.FIRST_EXCEPTION):
        if error:
            raise error


async def _run_until_first_ends(*coroutines: Coroutine[Any, Any, None]) -> None:
    """End as the first of them does. If several end at once, the one that is listed first wins."""
    error, *_ = await _run_together(coroutines, asyncio.FIRST_COMPLETED)
    if error:
        raise error


async def _run_together(
    coroutines: Sequence[Coroutine[Any, Any, None]], return_when: str
) -> list[BaseException | None]:
    """The outcomes of those that ended by themselves, once the rest have been cancelled."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=return_when)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return [task.exception() for task in tasks if task in done]
