"""The handlers of `InferenceService`."""

from collections.abc import AsyncIterator, Awaitable, Callable
from importlib.metadata import version
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message

from tectum.gateway.api.admission import Admission
from tectum.gateway.api.grpc.requests import generation_request
from tectum.gateway.api.status import gather_status
from tectum.gateway.api.timeouts import wait_for_client
from tectum.gateway.context import RequestContext
from tectum.gateway.gateway import Gateway
from tectum.gateway.output.choices import Delta
from tectum.protocol.sampling import Finish, Token
from tectum.runtime import rpc
from tectum.runtime.addresses import join_address
from tectum.runtime.errors import InvalidRequest
from tectum.runtime.settings import Settings
from tectum.v1 import inference_pb2 as api

SERVICE_NAME = "tectum.v1.InferenceService"

_FINISH_REASONS = {
    None: api.FINISH_REASON_UNSPECIFIED,
    Finish.STOP: api.FINISH_REASON_STOP,
    Finish.LENGTH: api.FINISH_REASON_LENGTH,
    Finish.TOOL_CALLS: api.FINISH_REASON_TOOL_CALLS,
}

Method = Callable[[Any, rpc.Context, RequestContext], Awaitable[Message | None]]


class InferenceServicer:
    def __init__(self, gateway: Gateway, admission: Admission, settings: Settings) -> None:
        self._gateway = gateway
        self._admission = admission
        self._address = join_address(settings.host, settings.grpc_port)
        self._max_wait = settings.max_wait

    def add_to(self, server: grpc.aio.Server) -> None:
        """The handlers take and give bytes, and parse messages themselves.

        The generated code would answer a malformed message with INTERNAL, not INVALID_ARGUMENT.
        """
        unary = grpc.unary_unary_rpc_method_handler
        server_streaming = grpc.unary_stream_rpc_method_handler
        client_streaming = grpc.stream_unary_rpc_method_handler
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Generate": server_streaming(self._admitted(self._generate, api.GenerateRequest)),
            "Tokenize": unary(self._admitted(self._tokenize, api.TokenizeRequest)),
            "Detokenize": unary(self._admitted(self._detokenize, api.DetokenizeRequest)),
            "Upload": client_streaming(self._admitted(self._upload, request_type=None)),
            # These two bypass admission, so that they answer even when the queue is full.
            "ListModels": unary(self._list_models),
            "Status": unary(self._status),
        }
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)]
        )

    def _admitted(self, method: Method, request_type: type[Message] | None) -> Any:
        """A handler that admits the call and parses its request, unless that is a stream."""
        name = method.__name__.removeprefix("_")

        async def handle(request: Any, call: rpc.Context) -> bytes | None:
            response = None
            async with rpc.errors_as_status(call):
                with self._admission.admit(name, rpc.headers(call)) as context:
                    if request_type:
                        request = _parse(request_type, request, context)
                    response = await method(request, call, context)
            return None if response is None else response.SerializeToString()

        return handle

    async def _generate(
        self, message: api.GenerateRequest, call: rpc.Context, context: RequestContext
    ) -> None:
        request = generation_request(message)
        with_logprobs = request.options.logprobs is not None
        is_first = True
        async with await self._gateway.prepare(request, context) as generation:
            async for deltas in generation:
                responses = [self._response(delta, with_logprobs=with_logprobs) for delta in deltas]
                if is_first:
                    is_first = False
                    if message.return_prompt_token_ids:
                        responses[0].prompt_token_ids.extend(generation.prompt_token_ids)
                    responses[0].prompt_logprobs.extend(
                        self._logprobs(token) for token in generation.prompt_logprobs
                    )
                if generation.finished:
                    responses[-1].usage.CopyFrom(api.Usage(**vars(generation.usage)))
                for response in responses:
                    await wait_for_client(call.write(response.SerializeToString()), self._max_wait)

    async def _tokenize(
        self, message: api.TokenizeRequest, _: rpc.Context, context: RequestContext
    ) -> Message:
        token_ids = await self._gateway.tokenize(generation_request(message.request), context)
        return api.TokenizeResponse(token_ids=token_ids)

    async def _detokenize(self, message: api.DetokenizeRequest, *_: object) -> Message:
        text = await self._gateway.detokenize(message.model, message.token_ids)
        return api.DetokenizeResponse(text=text)

    async def _upload(
        self, chunks: AsyncIterator[bytes], _: rpc.Context, context: RequestContext
    ) -> Message:
        pieces = []
        while (chunk := await wait_for_client(anext(chunks, None), self._max_wait)) is not None:
            pieces.append(_parse(api.UploadRequest, chunk, context).data)
        url, seconds = await self._gateway.uploads.put(b"".join(pieces))
        return api.UploadResponse(url=url, seconds_kept=seconds)

    async def _list_models(self, request: bytes, call: rpc.Context) -> bytes:
        models = [
            api.Model(id=model.name, max_model_len=model.max_model_len, parent=model.parent or "")
            for model in self._gateway.models
        ]
        return api.ListModelsResponse(models=models, version=version("tectum")).SerializeToString()

    async def _status(self, request: bytes, call: rpc.Context) -> bytes:
        pods = await gather_status(self._address, self._admission, self._gateway.fleet)
        return api.StatusResponse(pods=pods).SerializeToString()

    def _response(self, delta: Delta, *, with_logprobs: bool) -> api.GenerateResponse:
        response = api.GenerateResponse(
            index=delta.choice,
            text=delta.text,
            tool_calls=[
                api.ToolCall(id=call.id, name=call.name, arguments=call.arguments)
                for call in delta.tool_calls
            ],
            finish_reason=_FINISH_REASONS[delta.finish],
        )
        if delta.token:
            response.token_ids.append(delta.token.id)
            if with_logprobs:
                response.logprobs.append(self._logprobs(delta.token))
        if isinstance(delta.stop_reason, str):
            response.stop_string = delta.stop_reason
        elif delta.stop_reason is not None:
            response.stop_token_id = delta.stop_reason
        return response

    def _logprobs(self, token: Token) -> api.TokenLogprobs:
        top = [self._logprob(*alternative) for alternative in token.alternatives]
        return api.TokenLogprobs(chosen=self._logprob(token.id, token.logprob), top=top)

    def _logprob(self, token_id: int, logprob: float) -> api.Logprob:
        text, exact = self._gateway.token_bytes.text_and_bytes(token_id)
        return api.Logprob(token_id=token_id, token=text, token_bytes=exact, logprob=logprob)


def _parse(message_type: type[Message], data: bytes, context: RequestContext) -> Any:
    context.count_bytes(len(data))
    try:
        return message_type.FromString(data)
    except DecodeError as error:
        raise InvalidRequest(
            f"the message is malformed, or nested over 100 deep: {error}"
        ) from None
