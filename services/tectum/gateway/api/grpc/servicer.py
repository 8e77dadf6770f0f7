"""InferenceService."""

from collections.abc import AsyncIterator, Awaitable, Callable
from importlib.metadata import version
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message

from tectum.gateway.api.calls import Call, with_client
from tectum.gateway.api.grpc.requests import generation_request
from tectum.gateway.gateway import Gateway
from tectum.gateway.generation.generation import Generation
from tectum.gateway.output.choices import Delta
from tectum.protocol.sampling import Finish, Token
from tectum.runtime import rpc
from tectum.runtime.errors import InvalidRequest
from tectum.v1 import inference_pb2 as api

SERVICE_NAME = "tectum.v1.InferenceService"

_FINISH_REASONS = {
    None: api.FINISH_REASON_UNSPECIFIED,
    Finish.STOP: api.FINISH_REASON_STOP,
    Finish.LENGTH: api.FINISH_REASON_LENGTH,
    Finish.TOOL_CALLS: api.FINISH_REASON_TOOL_CALLS,
}

Method = Callable[[Any, rpc.Context, Call], Awaitable[Message | None]]


class InferenceServicer:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._max_wait = gateway.calls.max_wait

    def add_to(self, server: grpc.aio.Server) -> None:
        """By hand: the generated code answers a message that it cannot parse with INTERNAL."""
        unary, streaming = grpc.unary_unary_rpc_method_handler, grpc.unary_stream_rpc_method_handler
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Generate": streaming(self._admitted(self._generate, api.GenerateRequest)),
            "Tokenize": unary(self._admitted(self._tokenize, api.TokenizeRequest)),
            "Detokenize": unary(self._admitted(self._detokenize, api.DetokenizeRequest)),
            "Upload": grpc.stream_unary_rpc_method_handler(self._admitted(self._upload, None)),
            "ListModels": unary(self._list_models),
            "Status": unary(self._status),  # Not admitted: it must answer when the queue is full.
        }
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)]
        )

    def _admitted(self, method: Method, request_type: type[Message] | None) -> Any:
        name = method.__name__.removeprefix("_")

        async def handle(request: Any, context: rpc.Context) -> bytes | None:
            response = None
            async with rpc.errors_as_status(context):
                with self._gateway.calls.open(name, rpc.headers(context)) as call:
                    if request_type:
                        request = _parse(request_type, request, call)
                    response = await method(request, context, call)
            return None if response is None else response.SerializeToString()

        return handle

    async def _list_models(self, request: bytes, context: rpc.Context) -> bytes:
        models = (
            api.Model(id=m.name, max_model_len=m.max_model_len, parent=m.parent or "")
            for m in self._gateway.models
        )
        return api.ListModelsResponse(models=models, version=version("tectum")).SerializeToString()

    async def _status(self, request: bytes, context: rpc.Context) -> bytes:
        return api.StatusResponse(pods=await self._gateway.status()).SerializeToString()

    async def _tokenize(self, message: api.TokenizeRequest, _: rpc.Context, call: Call) -> Message:
        token_ids = await self._gateway.tokenize(generation_request(message.request), call)
        return api.TokenizeResponse(token_ids=token_ids)

    async def _detokenize(self, message: api.DetokenizeRequest, *_: object) -> Message:
        return api.DetokenizeResponse(
            text=await self._gateway.detokenize(message.model, message.token_ids)
        )

    async def _upload(self, chunks: AsyncIterator[bytes], _: rpc.Context, call: Call) -> Message:
        pieces = []
        while (chunk := await with_client(self._max_wait, anext(chunks, None))) is not None:
            pieces.append(_parse(api.UploadRequest, chunk, call).data)
        url, seconds = await self._gateway.uploads.put(b"".join(pieces))
        return api.UploadResponse(url=url, seconds_kept=seconds)

    async def _generate(
        self, message: api.GenerateRequest, context: rpc.Context, call: Call
    ) -> None:
        request, first = generation_request(message), True
        async with await self._gateway.prepare(request, call) as generation:
            async for deltas in generation:
                responses = [
                    self._response(d, with_logprobs=request.options.logprobs is not None)
                    for d in deltas
                ]
                if first:
                    self._describe_prompt(responses[0], generation, message.return_prompt_token_ids)
                    first = False
                if generation.finished:
                    responses[-1].usage.CopyFrom(api.Usage(**vars(generation.usage)))
                for response in responses:
                    await with_client(self._max_wait, context.write(response.SerializeToString()))

    def _response(self, delta: Delta, *, with_logprobs: bool) -> api.GenerateResponse:
        tokens = [delta.token] if delta.token else []
        response = api.GenerateResponse(
            index=delta.choice,
            text=delta.text,
            token_ids=[token.id for token in tokens],
            logprobs=map(self._logprobs, tokens) if with_logprobs else (),
            tool_calls=(
                api.ToolCall(id=c.id, name=c.name, arguments=c.arguments) for c in delta.tool_calls
            ),
            finish_reason=_FINISH_REASONS[delta.finish],
        )
        if isinstance(delta.stop_reason, str):
            response.stop_string = delta.stop_reason
        elif delta.stop_reason is not None:
            response.stop_token_id = delta.stop_reason
        return response

    def _describe_prompt(
        self, response: api.GenerateResponse, generation: Generation, with_ids: bool
    ) -> None:
        if with_ids:
            response.prompt_token_ids.extend(generation.prompt_token_ids)
        response.prompt_logprobs.extend(map(self._logprobs, generation.prompt_logprobs))

    def _logprobs(self, token: Token) -> api.TokenLogprobs:
        top = [self._logprob(*alternative) for alternative in token.alternatives]
        return api.TokenLogprobs(chosen=self._logprob(token.id, token.logprob), top=top)

    def _logprob(self, token_id: int, logprob: float) -> api.Logprob:
        text, exact = self._gateway.token_bytes.text_and_bytes(token_id)
        return api.Logprob(token_id=token_id, token=text, token_bytes=exact, logprob=logprob)


def _parse(message_type: type[Message], data: bytes, call: Call) -> Any:
    call.count_bytes(len(data))
    try:
        return message_type.FromString(data)
    except DecodeError as error:
        raise InvalidRequest(
            f"the message is malformed, or nested over 100 deep: {error}"
        ) from None
