"""The HTTP routes."""

import contextlib
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from tectum.gateway.api.admission import Admission
from tectum.gateway.api.anthropic.answer import MessagesAnswer, count_tokens
from tectum.gateway.api.anthropic.body import read_count, read_message
from tectum.gateway.api.http.bodies import is_short
from tectum.gateway.api.http.connection import Connection, Disconnected
from tectum.gateway.api.http.one_answer import send_answer
from tectum.gateway.api.openai import handlers, reading
from tectum.gateway.api.openai.responses.answer import ResponsesAnswer
from tectum.gateway.api.openai.responses.body import read_response
from tectum.gateway.context import RequestContext
from tectum.gateway.gateway import Gateway, ServedModel
from tectum.gateway.request import Json
from tectum.runtime import rpc
from tectum.runtime.audio import AUDIO_IS_NOT_SERVED
from tectum.runtime.errors import NotFound, RequestError, error_body
from tectum.runtime.settings import Settings
from tectum.runtime.tasks import run_until_first_ends

Handler = Callable[[Gateway, Any, Connection, RequestContext], Coroutine[Any, Any, None]]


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
        ("/v1/chat/completions", reading.read_chat, handlers.generate),
        ("/v1/completions", reading.read_completion, handlers.generate),
        ("/v1/responses", read_response, partial(send_answer, ResponsesAnswer)),
        ("/v1/messages", read_message, partial(send_answer, MessagesAnswer)),
        ("/v1/messages/count_tokens", read_count, count_tokens),
        ("/tokenize", reading.read_tokenize, handlers.tokenize),
        ("/detokenize", reading.read_detokenize, handlers.detokenize),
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
                await run_until_first_ends(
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
            is_short=is_short(body),
        )
        body.clear()  # Its media are held once more in `call`, and are counted only once.
        await self.handler(self.gateway, call, connection, context)


def _model_card(model: ServedModel, created: int) -> Json:
    return {
        "id": model.name,
        "object": "model",
        "created": created,
        "owned_by": "tectum",
        "max_model_len": model.max_model_len,
        "parent": model.parent,
    }
