"""`InferenceService.Watch`: a live session's messages and events, as protobuf has them."""

import asyncio
import io
from collections.abc import AsyncIterator
from dataclasses import asdict

from google.protobuf.message import DecodeError
from google.protobuf.proto import parse_length_prefixed

from tectum.gateway.api.arrivals import ArrivingMessages
from tectum.gateway.api.grpc import requests
from tectum.gateway.api.grpc.reading import parse
from tectum.gateway.api.grpc.responses import FINISH_REASONS, add_logprobs
from tectum.gateway.api.live import events
from tectum.gateway.api.live.messages import (
    MAX_ID_LENGTH,
    Ask,
    Cancel,
    ClientMessage,
    End,
    Frame,
    QuestionFields,
    Start,
    Unreadable,
    WindowOptions,
    check_message_size,
)
from tectum.gateway.output.detokenizer import TokenBytes
from tectum.gateway.request import GenerationOptions, Json, RawImage, validating
from tectum.runtime import rpc
from tectum.runtime.errors import InvalidRequest
from tectum.v1 import inference_pb2 as api

_FRAME_TAG = api.WatchRequest(frame=api.WatchRequest.Frame()).SerializeToString()[:1]


class WatchStream:
    def __init__(
        self,
        messages: AsyncIterator[bytes],
        call: rpc.Context,
        arriving: ArrivingMessages,
        token_bytes: TokenBytes,
    ) -> None:
        self._messages = messages
        self._call = call
        self._arriving = arriving
        self._token_bytes = token_bytes
        self._has_ended = False

    async def read(self) -> ClientMessage:
        if self._has_ended:
            await asyncio.Event().wait()  # If the client leaves now, gRPC cancels the call.
        data = await self._arriving.wait_for(anext(self._messages, None), in_session=True)
        self._has_ended = data is None
        return End() if data is None else read_message(data)

    async def write(self, event: events.Event) -> None:
        fields: Json
        if isinstance(event, events.Answer):
            fields = {"answer": await self._answer(event)}
        elif isinstance(event, events.Failure):
            error = {"code": event.error.code, "message": rpc.details_of(event.error)}
            about = {"id": event.id, "index": event.index, "will_retry": event.will_retry}
            fields = {"error": error | about}
        else:
            fields = {events.PLAIN_EVENT_NAMES[type(event)]: asdict(event)}
        await self._call.write(api.WatchResponse(**fields).SerializeToString())

    async def _answer(self, answer: events.Answer) -> api.WatchResponse.Answer:
        message = api.WatchResponse.Answer(
            id=answer.id,
            text=answer.text,
            reasoning=answer.reasoning or "",
            frames=answer.frames,
            times=answer.times,
            time_to_first_token=answer.time_to_first_token,
            finish_reason=FINISH_REASONS[answer.finish],
            usage=api.Usage(**vars(answer.usage)),
            token_ids=[token.id for token in answer.tokens],
        )
        if answer.with_logprobs:
            await add_logprobs(message.logprobs, answer.tokens, self._token_bytes)
        return message


def read_message(data: bytes) -> ClientMessage:
    question_id = None
    try:
        if frame := _lone_frame(data):
            return _frame(frame)
        check_message_size(len(data))
        request = parse(api.WatchRequest, data)
        with validating():
            match request.WhichOneof("message"):
                case "start":
                    return _start(request.start, len(data))
                case "frame":
                    return _frame(request.frame)
                case "ask":
                    question_id = request.ask.id[:MAX_ID_LENGTH]
                    return _ask(request.ask, len(data))
                case "cancel":
                    return Cancel(request.cancel.id)
        raise InvalidRequest("set exactly one of start, frame, ask and cancel")
    except InvalidRequest as error:
        return Unreadable(error, question_id)


def _lone_frame(data: bytes) -> api.WatchRequest.Frame | None:
    """Only a frame may be large. Any other message could take thirty times its size to parse."""
    stream = io.BytesIO(data)
    if stream.read(1) != _FRAME_TAG:
        return None
    try:
        frame = parse_length_prefixed(api.WatchRequest.Frame, stream)
    except (DecodeError, ValueError, OverflowError):
        return None
    return frame if stream.tell() == len(data) else None


def _frame(frame: api.WatchRequest.Frame) -> Frame:
    source: bytes | RawImage = frame.data
    if frame.HasField("pixels"):
        source = RawImage(frame.pixels.width, frame.pixels.height, frame.pixels.rgb)
    return Frame(source, frame.time if frame.HasField("time") else None, frame.keep)


def _start(start: api.WatchRequest.Start, nbytes: int) -> Start:
    options = GenerationOptions(
        model=start.model,
        cache_salt=start.cache_salt,
        priority=start.priority,
        mm_processor_kwargs=requests.struct_as_json(
            start.mm_processor_kwargs, "mm_processor_kwargs"
        ),
    )
    return Start(
        WindowOptions.model_validate(requests.set_fields(start)),
        options,
        requests.struct_as_json(start.chat_template_kwargs, "chat_template_kwargs"),
        start.low_detail if start.HasField("low_detail") else None,
        nbytes,
    )


def _ask(ask: api.WatchRequest.Ask, nbytes: int) -> Ask:
    question = QuestionFields.model_validate(requests.set_fields(ask))
    options = GenerationOptions.model_validate(requests.sampling_fields(ask.sampling))
    return Ask(question, options, requests.effort_variables(ask.reasoning_effort), nbytes)
