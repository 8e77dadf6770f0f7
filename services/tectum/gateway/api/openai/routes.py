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
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from tectum.gateway.api.admission import Admission
from tectum.gateway.api.openai import reading
from tectum.gateway.api.openai.connection import Connection, Disconnected
from tectum.gateway.api.openai.lazy_json import LazyArray
from tectum.gateway.api.openai.responses import (
    ChatResponseBuilder,
    CompletionResponseBuilder,
    token_id_array,
)
from tectum.gateway.context import RequestContext
from tectum.gateway.gateway import Gateway, ServedModel
from tectum.gateway.generation.generation import Generation, Usage, token_bytes_held
from tectum.gateway.output.choices import Delta
from tectum.gateway.request import Json
from tectum.runtime import rpc
from tectum.runtime.audio import AUDIO_IS_NOT_SERVED
from tectum.runtime.errors import NotFound, RequestError, error_body
from tectum.runtime.settings import Settings

Handler = Callable[[Gateway, Any, Connection, RequestContext], Coroutine[Any, Any, None]]

_TOKEN_STRS_STEP = 4096


def add_routes(app: FastAPI, gateway: Gateway, admission: Admission, settings: Settings) -> None:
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

    @app.post("/v1/audio/{task:path}")
    async def audio() -> JSONResponse:
        return JSONResponse(error_body(400, AUDIO_IS_NOT_SERVED), 400)

    @app.get("/version")
    async def own_version() -> Json:
        return {"version": version("tectum")}

    posts: list[tuple[str, Callable[..., Any], Handler]] = [
        ("/v1/chat/completions", reading.read_chat, _generate),
        ("/v1/completions", reading.read_completion, _generate),
        ("/tokenize", reading.read_tokenize, _tokenize),
        ("/detokenize", reading.read_detokenize, _detokenize),
    ]
    for path, read_body, handler in posts:
        endpoint = _PostEndpoint(read_body, handler, gateway, admission, settings)
        app.router.routes.append(Route(path, endpoint, methods=["POST"]))


@dataclass(frozen=True)
class _PostEndpoint:
    """Admits a call, reads and parses its body, and runs its handler until the client leaves."""

    read_body: Callable[..., Any]
    handler: Handler
    gateway: Gateway
    admission: Admission
    settings: Settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = Connection(scope, receive, send, self.settings)
        try:
            with self.admission.admit(f"POST {scope['path']}", connection.headers) as context:
                context.account.check_door(connection.declared_length)
                body = await connection.read_body(context.account.count_input)
                context.enter_queue()
                await _run_until_first_ends(
                    self._answer(body, connection, context), connection.raise_on_disconnect()
                )
        except Disconnected:
            pass
        except Exception as cause:
            # Sending the error times out too if it was the client that stopped reading.
            with contextlib.suppress(RequestError):
                await connection.send_error(rpc.report(cause))

    async def _answer(
        self, body: bytearray, connection: Connection, context: RequestContext
    ) -> None:
        call = await self.gateway.read(
            partial(self.read_body, body),
            context,
            nbytes=len(body),
            is_short=reading.is_short(body),
        )
        body.clear()  # Its media are held once more in `call`, and are counted only once.
        await self.handler(self.gateway, call, connection, context)


async def _generate(
    gateway: Gateway, call: reading.GenerationCall, connection: Connection, context: RequestContext
) -> None:
    """A completion body may hold several prompts. Choices are numbered across all of them."""
    generations = await gateway.prepare(call.requests, context, streams=call.stream)
    first = call.requests[0]
    options = first.options
    usages = [generation.usage for generation in generations]
    if call.echo:
        prompt_tokens = sum(usage.prompt_tokens for usage in usages)
        context.account.hold_bytes(prompt_tokens * token_bytes_held(top_logprobs=None))
    connection.response_headers |= media_headers(usages[0])
    builder = (ChatResponseBuilder if first.is_chat else CompletionResponseBuilder)(
        context.id,
        options.model or gateway.model_names[0],
        gateway.token_bytes,
        stream=call.stream,
        logprobs=options.logprobs is not None,
        token_ids=call.return_token_ids,
    )
    if call.return_token_ids and first.is_chat:
        builder.show_prompt_token_ids(generations[0])
    usages_in_chunks = usages if call.stream_options.continuous_usage_stats else ()
    collected: defaultdict[int, list[Delta]] = defaultdict(list)

    async def consume(generation: Generation, first_index: int) -> None:
        must_echo = call.echo
        async with generation:
            async for deltas in generation:
                if must_echo:
                    must_echo = False
                    await builder.echo(generation)
                by_index = defaultdict(list) if call.stream else collected
                for delta in deltas:
                    by_index[first_index + delta.choice].append(delta)
                if call.stream:
                    await connection.send_events(
                        builder.chunk([builder.choice(index, new, generation)], usages_in_chunks)
                        for index, new in by_index.items()
                    )

    await _run_all(
        consume(generation, number * options.n) for number, generation in enumerate(generations)
    )
    if call.stream:
        if call.stream_options.include_usage:
            await connection.send_events([builder.chunk([], usages)])
        await connection.send_events([], done=True)
    else:
        choices = (
            builder.choice(index, collected.pop(index), generations[index // options.n])
            for index in sorted(collected)
        )
        await connection.send_json(builder.full_response(choices, usages))


def media_headers(usage: Usage) -> dict[str, str]:
    """What the model did not see as it was sent. A stream may have no usage to say so in."""
    headers = {}
    if usage.scaled_media:
        headers["tectum-scaled-media"] = usage.scaled_media
    if usage.animated_images:
        headers["tectum-animated-images"] = usage.animated_images
    if any(usage.unreadable_video_frames):
        headers["tectum-unreadable-video-frames"] = usage.unreadable_video_frames
    return {name: ",".join(map(str, numbers)) for name, numbers in headers.items()}


async def _tokenize(
    gateway: Gateway, call: reading.TokenizeCall, connection: Connection, context: RequestContext
) -> None:
    token_ids = await gateway.tokenize(call.request, context)
    token_strs = map(gateway.tokenizer.id_to_token, map(int, token_ids))
    await connection.send_json(
        {
            "count": len(token_ids),
            "max_model_len": gateway.model_named(call.request.options.model).max_model_len,
            "tokens": token_id_array(token_ids),
            "token_strs": LazyArray(token_strs, _TOKEN_STRS_STEP)
            if call.return_token_strs
            else None,
        }
    )


async def _detokenize(
    gateway: Gateway, call: reading.Detokenized, connection: Connection, context: RequestContext
) -> None:
    gateway.model_named(call.model)  # Refuses a model that is not served.
    context.account.hold_bytes(len(call.text))
    await connection.send_json({"prompt": call.text})


def _model_card(model: ServedModel, created: int) -> Json:
    return {
        "id": model.name,
        "object": "model",
        "created": created,
        "owned_by": "tectum",
        "max_model_len": model.max_model_len,
        "parent": model.parent,
    }


async def _run_all(coroutines: Iterable[Coroutine[Any, Any, None]]) -> None:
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
    coroutines: Iterable[Coroutine[Any, Any, None]], return_when: str
) -> list[BaseException | None]:
    """The outcomes of those that ended by themselves, once the rest have been cancelled."""
    tasks = []
    try:
        for coroutine in coroutines:
            tasks.append(asyncio.create_task(coroutine))
            if len(tasks) > 2:
                await asyncio.sleep(0)  # Starting hundreds at once would hold up other streams.
        done, _ = await asyncio.wait(tasks, return_when=return_when)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return [task.exception() for task in tasks if task in done]
