"""The public gRPC API."""

from typing import Any

from google.protobuf.json_format import MessageToDict

from tectum.gateway.detokenizer import spell
from tectum.gateway.gateway import Gateway
from tectum.gateway.generation import Delta
from tectum.gateway.request import (
    ROLES,
    Conversation,
    GenerationRequest,
    MediaPart,
    Message,
    Options,
    validating,
)
from tectum.models.planner import MediaKind
from tectum.protocol.sampling import Finish
from tectum.runtime import rpc
from tectum.runtime.errors import InvalidRequest, quoted
from tectum.v1 import inference_pb2 as api
from tectum.v1 import inference_pb2_grpc

_FINISH_REASONS = {
    None: api.FINISH_REASON_UNSPECIFIED,
    Finish.STOP: api.FINISH_REASON_STOP,
    Finish.LENGTH: api.FINISH_REASON_LENGTH,
}


class InferenceServicer(inference_pb2_grpc.InferenceServiceServicer):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def ListModels(
        self, request: api.ListModelsRequest, context: rpc.Context
    ) -> api.ListModelsResponse:
        model = api.Model(id=self._gateway.model_name, max_model_len=self._gateway.max_model_len)
        return api.ListModelsResponse(models=[model])

    async def Generate(  # type: ignore[override]  # It writes to the context rather than yield.
        self, request: api.GenerateRequest, context: rpc.Context
    ) -> None:
        async with rpc.errors_as_status(context):
            with self._gateway.call() as count_bytes:
                count_bytes(request.ByteSize())
                await self._generate(request, context)

    async def _generate(self, message: api.GenerateRequest, context: rpc.Context) -> None:
        request = GenerationRequest(_prompt(message), _options(message))
        async with await self._gateway.prepare(request) as generation:
            usage = generation.usage
            async for delta in generation:
                response = self._response(delta, request.options)
                if message.return_prompt_token_ids and usage.completion_tokens == 1:
                    response.prompt_token_ids.extend(generation.prompt_token_ids)
                if generation.finished:
                    response.usage.prompt_tokens = usage.prompt_tokens
                    response.usage.completion_tokens = usage.completion_tokens
                    response.usage.cached_tokens = usage.cached_tokens
                await self._gateway.with_client(context.write(response))

    def _response(self, delta: Delta, options: Options) -> api.GenerateResponse:
        token = delta.token
        response = api.GenerateResponse(
            index=delta.choice,
            text=delta.text,
            token_ids=[token.id],
            finish_reason=_FINISH_REASONS[delta.finish],
        )
        if options.logprobs is not None:
            top = [self._logprob(*alternative) for alternative in token.alternatives]
            response.logprobs.add(chosen=self._logprob(token.id, token.logprob), top=top)
        return response

    def _logprob(self, token_id: int, logprob: float) -> api.Logprob:
        text, exact = spell(self._gateway.tokenizer, token_id)
        return api.Logprob(token_id=token_id, token=text, token_bytes=exact, logprob=logprob)


def _options(request: api.GenerateRequest) -> Options:
    # Sampling's fields are named as the options are, and only those that are set are listed.
    sampling: dict[str, Any] = {field.name: value for field, value in request.sampling.ListFields()}
    try:
        processor_kwargs = MessageToDict(request.mm_processor_kwargs)
    except ValueError as error:
        raise InvalidRequest(f"mm_processor_kwargs is not valid JSON: {error}") from None
    others = {
        "stop": list(request.sampling.stop),
        "model": request.model,
        "priority": request.priority,
        "cache_salt": request.cache_salt,
        "mm_processor_kwargs": processor_kwargs,
    }
    with validating():
        return Options.model_validate(sampling | others)


def _prompt(request: api.GenerateRequest) -> Conversation | str | tuple[int, ...]:
    if sum(map(bool, (request.messages, request.prompt, request.prompt_token_ids))) != 1:
        raise InvalidRequest("set exactly one of messages, prompt and prompt_token_ids")
    if request.messages:
        return Conversation(tuple(map(_message, request.messages)))
    return request.prompt or tuple(request.prompt_token_ids)


def _message(message: api.Message) -> Message:
    for role in ROLES:
        if message.role == role:
            return Message(role, tuple(map(_part, message.parts)))
    raise InvalidRequest(f"the role {quoted(message.role)} is not one of {', '.join(ROLES)}")


def _part(part: api.Part) -> str | MediaPart:
    match part.WhichOneof("content"):
        case "text":
            return part.text
        case "image":
            return MediaPart(MediaKind.IMAGE, part.image.url or part.image.data)
        case "video":
            return MediaPart(MediaKind.VIDEO, part.video.url or part.video.data)
    raise InvalidRequest("a part must have a text, an image or a video")
