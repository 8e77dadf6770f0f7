"""A session's messages and events as the WebSocket has them, in the words of OpenAI's chat."""

from dataclasses import asdict
from functools import partial
from typing import Any, Literal

from pydantic import BaseModel, TypeAdapter

from tectum.gateway.api.http.lazy_json import array_of, token_id_array
from tectum.gateway.api.http.objects import OpenAIBaseModel
from tectum.gateway.api.live import events
from tectum.gateway.api.live.messages import (
    MAX_ID_LENGTH,
    Ask,
    Cancel,
    ClientMessage,
    End,
    QuestionFields,
    Start,
    Unreadable,
    WindowOptions,
    check_message_size,
)
from tectum.gateway.api.openai.completions import (
    LOGPROBS_STEP,
    logprob_with_alternatives,
    total_usage,
)
from tectum.gateway.api.openai.requests import ChatSampling
from tectum.gateway.output.detokenizer import TokenBytes
from tectum.gateway.request import (
    GenerationOptions,
    Json,
    ReasoningEffort,
    validating,
    variables_for_effort,
)
from tectum.runtime.errors import InvalidRequest, RequestError, error_body, quoted

_JSON = TypeAdapter(Json)


class NextFrame(BaseModel, extra="forbid", frozen=True):
    """What a binary message has no room for."""

    time: float | None = None
    keep: bool = False


class _StartFields(OpenAIBaseModel, extra="forbid"):
    """Those that are not the window's. `GenerationOptions` checks the last four."""

    detail: Literal["low", "high", "auto"] = "auto"
    chat_template_kwargs: Json = {}  # noqa: RUF012
    model: Any = None
    cache_salt: Any = None
    priority: Any = None
    mm_processor_kwargs: Any = None


class _AskFields(ChatSampling):
    """Those that are not the question's."""

    reasoning_effort: ReasoningEffort | None = None
    chat_template_kwargs: Json = {}  # noqa: RUF012


class _CancelFields(BaseModel, extra="forbid"):
    id: str = ""


class _NoFields(BaseModel, extra="forbid"):
    pass


def read_message(text: str) -> ClientMessage | NextFrame:
    fields: Json = {}
    try:
        data = text.encode()
        check_message_size(len(data))
        with validating():
            fields = {k: v for k, v in _JSON.validate_json(data).items() if v is not None}
            return _message(fields, len(data))
    except InvalidRequest as error:
        given = fields.get("id") if fields.get("type") == "ask" else None
        return Unreadable(error, given[:MAX_ID_LENGTH] if isinstance(given, str) else None)


def _message(given: Json, nbytes: int) -> ClientMessage | NextFrame:
    fields = {name: value for name, value in given.items() if name != "type"}
    match given.get("type"):
        case "start":
            return _start(fields, nbytes)
        case "next_frame":
            return NextFrame.model_validate(fields)
        case "ask":
            return _ask(fields, nbytes)
        case "cancel":
            return Cancel(_CancelFields.model_validate(fields).id)
        case "end":
            _NoFields.model_validate(fields)
            return End()
        case other:
            raise InvalidRequest(
                f"type is {quoted(other)}, and must be start, next_frame, ask, cancel or end; "
                "a frame is a binary message"
            )


def _start(fields: Json, nbytes: int) -> Start:
    window = WindowOptions.model_validate(fields)
    own = _StartFields.model_validate(_without(fields, WindowOptions))
    shared = own.model_dump(include=set(GenerationOptions.model_fields), exclude_unset=True)
    low_detail = None if own.detail == "auto" else own.detail == "low"
    options = GenerationOptions.model_validate(shared)
    return Start(window, options, own.chat_template_kwargs, low_detail, nbytes)


def _ask(fields: Json, nbytes: int) -> Ask:
    question = QuestionFields.model_validate(fields)
    own = _AskFields.model_validate(_without(fields, QuestionFields))
    variables = variables_for_effort(own.reasoning_effort) | own.chat_template_kwargs
    return Ask(question, own.chat_options(), variables, nbytes)


def _without(fields: Json, model: type[BaseModel]) -> Json:
    return {name: value for name, value in fields.items() if name not in model.model_fields}


def event_json(event: events.Event, token_bytes: TokenBytes) -> Json:
    if isinstance(event, events.Answer):
        fields = _answer(event, token_bytes)
    elif isinstance(event, events.Failure):
        about = {"id": event.id, "index": event.index, "will_retry": event.will_retry or None}
        fields = error_json(event.error) | about
    else:
        fields = {"type": events.PLAIN_EVENT_NAMES[type(event)], **asdict(event)}
    return {name: value for name, value in fields.items() if value is not None}


def error_json(error: RequestError) -> Json:
    body = error_body(error.http_status, str(error), error.param, error.openai_code)
    return {"type": "error", **body}


def _answer(answer: events.Answer, token_bytes: TokenBytes) -> Json:
    entry = partial(logprob_with_alternatives, token_bytes)
    logprobs = None
    if answer.with_logprobs:
        logprobs = {"content": array_of(entry, answer.tokens, LOGPROBS_STEP)}
    return {
        "type": "answer",
        "id": answer.id,
        "text": answer.text,
        "reasoning": answer.reasoning,
        "frames": answer.frames,
        "times": answer.times,
        "time_to_first_token": answer.time_to_first_token,
        "finish_reason": answer.finish.value,
        "token_ids": token_id_array(token.id for token in answer.tokens),
        "logprobs": logprobs,
        "usage": total_usage([answer.usage]),
    }
