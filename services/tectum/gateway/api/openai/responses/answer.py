"""A response's output items, and the events in which they are streamed."""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from tectum.gateway.api.http.lazy_json import array_of
from tectum.gateway.api.http.one_answer import AnswerBuilder
from tectum.gateway.api.http.usage import prompt_details
from tectum.gateway.api.openai.completions import LOGPROBS_STEP, logprob_with_alternatives
from tectum.gateway.output.choices import Delta
from tectum.gateway.output.tools.calls import ToolCallDelta
from tectum.gateway.request import Json
from tectum.protocol.sampling import Finish, Token
from tectum.runtime.errors import RequestError, error_body

_Kind = Literal["reasoning", "message", "function_call"]
_ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc"}
# What the events for each kind's text are called, before ".delta" and ".done".
_TEXT_EVENTS = {
    "reasoning": "response.reasoning_text",
    "message": "response.output_text",
    "function_call": "response.function_call_arguments",
}


@dataclass(eq=False)
class _OutputItem:
    kind: _Kind
    id: str
    index: int
    call: ToolCallDelta | None = None  # Its first piece, which has the call's id and name.
    status: str = "in_progress"
    pieces: list[str] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)  # If their logprobs are wanted.

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class ResponsesAnswer(AnswerBuilder):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._created_at = int(time.time())
        self._event_numbers = itertools.count()
        self._status = "in_progress"
        self._error: Json | None = None
        self._items: list[_OutputItem] = []
        # These are open side by side only if a model thinks in the middle of a call.
        self._open_text: _OutputItem | None = None
        self._open_call: _OutputItem | None = None
        self._unsent_tokens: list[Token] = []  # Their text is still held back.

    def start(self) -> Iterator[Json]:
        yield self._event("response.created", response=self.body())
        yield self._event("response.in_progress", response=self.body())

    def add(self, deltas: list[Delta]) -> Iterator[Json]:
        for delta in deltas:
            self._note_token(delta)
            if delta.reasoning:
                yield from self._add_text("reasoning", delta.reasoning)
            # One token can end a call, and go on with text or with another call.
            new_calls = [piece for piece in delta.tool_call_deltas if piece.id]
            for piece in delta.tool_call_deltas:
                if not piece.id:
                    yield from self._add_arguments(piece)
            yield from self._close_call_if_whole(delta)
            if delta.text:
                yield from self._close_call("incomplete")
                yield from self._add_text("message", delta.text)
            for piece in new_calls:
                yield from self._begin_call(piece)
                yield from self._add_arguments(piece)
                yield from self._close_call_if_whole(delta)
            if delta.finish:
                yield from self._finish(delta.finish)

    def fail(self, error: RequestError) -> list[Json]:
        self._status = "failed"
        self._error = {"code": "server_error", "message": str(error)}
        # OpenAI's clients raise at an event that has the usual `error` object in it.
        usual = error_body(error.http_status, str(error), error.param, error.openai_code)
        return [
            self._event("error", **self._error, param=error.param, **usual),
            self._event("response.failed", response=self.body()),
        ]

    def body(self) -> Json:
        has_ended = self._status != "in_progress"
        is_cut = self._status == "incomplete"
        return {
            "id": f"resp_{self.request_id}",
            "object": "response",
            "created_at": self._created_at,
            "model": self.model,
            "status": self._status,
            "error": self._error,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item_json(item) for item in self._items],
            "usage": self._usage_json() if has_ended else None,
            "store": False,
            "previous_response_id": None,
            "truncation": "disabled",
            **self.call.repeated_fields,
            **(self.token_id_fields() if has_ended else {}),
        }

    def _note_token(self, delta: Delta) -> None:
        """Only a message's text has logprobs."""
        if delta.is_reasoning_token or delta.tool_call_deltas or self._open_call:
            self._unsent_tokens.clear()
        elif delta.token and self.call.request.options.logprobs is not None:
            self._unsent_tokens.append(delta.token)

    def _add_text(self, kind: _Kind, text: str) -> Iterator[Json]:
        item = self._open_text
        if item is None or item.kind != kind:
            yield from self._close_text("completed")
            item = self._open_text = self._new_item(kind)
            empty: Json = self._item_json(item) | {"content": []}
            yield self._event("response.output_item.added", output_index=item.index, item=empty)
            yield self._about(item, "response.content_part.added", part=self._part_json(item))
        item.pieces.append(text)
        fields: Json = {"delta": text}
        if kind == "message":
            tokens, self._unsent_tokens = self._unsent_tokens, []
            item.tokens += tokens
            fields["logprobs"] = self._logprobs(tokens)
        yield self._about(item, f"{_TEXT_EVENTS[kind]}.delta", **fields)

    def _close_text(self, status: str) -> Iterator[Json]:
        if item := self._open_text:
            self._open_text = None
            logprobs = {"logprobs": self._logprobs(item.tokens)} if item.kind == "message" else {}
            yield self._about(item, f"{_TEXT_EVENTS[item.kind]}.done", text=item.text, **logprobs)
            yield self._about(item, "response.content_part.done", part=self._part_json(item))
            yield self._item_done(item, status)

    def _begin_call(self, first: ToolCallDelta) -> Iterator[Json]:
        yield from self._close_text("completed")
        yield from self._close_call("incomplete")
        item = self._open_call = self._new_item("function_call", first)
        added = self._item_json(item)
        yield self._event("response.output_item.added", output_index=item.index, item=added)

    def _add_arguments(self, piece: ToolCallDelta) -> Iterator[Json]:
        item = self._open_call
        if item and piece.arguments:
            item.pieces.append(piece.arguments)
            yield self._about(item, f"{_TEXT_EVENTS[item.kind]}.delta", delta=piece.arguments)

    def _close_call_if_whole(self, delta: Delta) -> Iterator[Json]:
        first = self._open_call.call if self._open_call else None
        if first and any(call.id == first.id for call in delta.tool_calls):
            yield from self._close_call("completed")

    def _close_call(self, status: str) -> Iterator[Json]:
        if item := self._open_call:
            assert item.call is not None
            self._open_call = None
            done = f"{_TEXT_EVENTS[item.kind]}.done"
            yield self._about(item, done, name=item.call.name, arguments=item.text)
            yield self._item_done(item, status)

    def _finish(self, finish: Finish) -> Iterator[Json]:
        self._status = "incomplete" if finish is Finish.LENGTH else "completed"
        is_in_message = self._open_text is not None and self._open_text.kind == "message"
        # An agent takes a completed response with neither text nor a call for an unfinished turn.
        is_blank = all(item.kind == "reasoning" for item in self._items)
        is_cut_in_thought = finish is Finish.LENGTH and bool(self._items)
        if (is_in_message and self._unsent_tokens) or (is_blank and not is_cut_in_thought):
            yield from self._add_text("message", "")
        yield from self._close_text(self._status)
        yield from self._close_call("incomplete")
        yield self._event(f"response.{self._status}", response=self.body())

    def _new_item(self, kind: _Kind, call: ToolCallDelta | None = None) -> _OutputItem:
        index = len(self._items)
        item = _OutputItem(kind, f"{_ID_PREFIXES[kind]}_{self.request_id}_{index}", index, call)
        self._items.append(item)
        return item

    def _item_done(self, item: _OutputItem, status: str) -> Json:
        item.status = status
        whole = self._item_json(item)
        return self._event("response.output_item.done", output_index=item.index, item=whole)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": kind, "sequence_number": next(self._event_numbers), **fields}

    def _about(self, item: _OutputItem, kind: str, **fields: Any) -> Json:
        if not item.call:
            fields["content_index"] = 0
        return self._event(kind, item_id=item.id, output_index=item.index, **fields)

    def _item_json(self, item: _OutputItem) -> Json:
        common = {"type": item.kind, "id": item.id, "status": item.status}
        if call := item.call:
            return {**common, "call_id": call.id, "name": call.name, "arguments": item.text}
        own: Json = {"role": "assistant"} if item.kind == "message" else {"summary": []}
        return {**common, **own, "content": [self._part_json(item)]}

    def _part_json(self, item: _OutputItem) -> Json:
        if item.kind == "reasoning":
            return {"type": "reasoning_text", "text": item.text}
        logprobs = self._logprobs(item.tokens)
        return {"type": "output_text", "text": item.text, "annotations": [], "logprobs": logprobs}

    def _logprobs(self, tokens: Sequence[Token]) -> object:
        entry = partial(logprob_with_alternatives, self.token_bytes)
        return array_of(entry, tuple(tokens), LOGPROBS_STEP)

    def _usage_json(self) -> Json:
        usage = self.usage
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cache_write_tokens": 0, **prompt_details([usage])},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
