"""A message's content blocks, and the events in which they are streamed.

A call is sent once it is whole and well formed, because Anthropic's clients raise at arguments that
are not JSON. One that the model breaks off is sent as text.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from tectum.gateway.api.http.connection import Connection
from tectum.gateway.api.http.lazy_json import RawJson
from tectum.gateway.api.http.one_answer import AnswerBuilder
from tectum.gateway.api.http.usage import prompt_details
from tectum.gateway.context import RequestContext
from tectum.gateway.gateway import Gateway
from tectum.gateway.output.choices import Delta
from tectum.gateway.prompt.renderer import RenderedRequest
from tectum.gateway.request import Json, ToolCall
from tectum.protocol.sampling import Finish
from tectum.runtime.errors import RequestError
from tectum.runtime.http_errors import anthropic_error_body

_STOP_REASONS = {
    Finish.STOP: "end_turn",
    Finish.LENGTH: "max_tokens",
    Finish.TOOL_CALLS: "tool_use",
}
# Nothing checks it. Clients send thinking back as such only if it has some signature.
_SIGNATURE = "unsigned"


@dataclass(eq=False)
class _Prose:
    kind: Literal["text", "thinking"]
    pieces: list[str] = field(default_factory=list)


class MessagesAnswer(AnswerBuilder):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._blocks: list[_Prose | ToolCall] = []
        self._open: _Prose | None = None
        self._stop: Json = {"stop_reason": None, "stop_sequence": None}

    def start(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.body()}

    def add(self, deltas: list[Delta]) -> Iterator[Json]:
        if any(delta.tool_call_deltas for delta in deltas):
            yield {"type": "ping"}  # A long call would otherwise look like a dead connection.
        for delta in deltas:
            if delta.reasoning:
                yield from self._add_prose("thinking", delta.reasoning)
            if delta.text:
                yield from self._add_prose("text", delta.text)
            for call in delta.tool_calls:
                yield from self._add_call(call)
            if delta.finish:
                yield from self._finish(delta.finish, delta.stop_reason)

    def fail(self, error: RequestError) -> list[Json]:
        return [anthropic_error_body(error.http_status, str(error))]

    def body(self) -> Json:
        return {
            "id": f"msg_{self.request_id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [_block_json(block) for block in self._blocks],
            **self._stop,
            "usage": self._usage_json(),
            **(self.token_id_fields() if self._stop["stop_reason"] else {}),
        }

    def _add_prose(self, kind: Literal["text", "thinking"], text: str) -> Iterator[Json]:
        if self._open is None or self._open.kind != kind:
            yield from self._close()
            self._open = _Prose(kind)
            self._blocks.append(self._open)
            unsigned = {"signature": ""} if kind == "thinking" else {}
            yield self._about_last("start", content_block={"type": kind, kind: "", **unsigned})
        self._open.pieces.append(text)
        yield self._about_last("delta", delta={"type": f"{kind}_delta", kind: text})

    def _close(self) -> Iterator[Json]:
        if self._open is None:
            return
        if self._open.kind == "thinking":
            signature = {"type": "signature_delta", "signature": _SIGNATURE}
            yield self._about_last("delta", delta=signature)
        self._open = None
        yield self._about_last("stop")

    def _add_call(self, call: ToolCall) -> Iterator[Json]:
        yield from self._close()
        self._blocks.append(call)
        yield self._about_last("start", content_block=_block_json(call) | {"input": {}})
        arguments = {"type": "input_json_delta", "partial_json": call.arguments}
        yield self._about_last("delta", delta=arguments)
        yield self._about_last("stop")

    def _finish(self, finish: Finish, stopped_by: str | int | None) -> Iterator[Json]:
        if not self._blocks:  # Programs read content[0].
            yield from self._add_prose("text", "")
        yield from self._close()
        self._stop = {"stop_reason": _STOP_REASONS[finish], "stop_sequence": None}
        if finish is Finish.STOP and isinstance(stopped_by, str):
            self._stop = {"stop_reason": "stop_sequence", "stop_sequence": stopped_by}
        ending = {"delta": self._stop, "usage": self._usage_json(), **self.token_id_fields()}
        yield {"type": "message_delta", **ending}
        yield {"type": "message_stop"}

    def _about_last(self, stage: str, **fields: Any) -> Json:
        return {"type": f"content_block_{stage}", "index": len(self._blocks) - 1, **fields}

    def _usage_json(self) -> Json:
        usage = self.usage
        return {
            # In this API, the prompt's tokens are the sum of these three.
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "input_tokens_details": prompt_details([usage]),
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _block_json(block: _Prose | ToolCall) -> Json:
    if isinstance(block, ToolCall):
        arguments = RawJson(block.arguments)
        return {"type": "tool_use", "id": block.id, "name": block.name, "input": arguments}
    signature = {"signature": _SIGNATURE} if block.kind == "thinking" else {}
    return {"type": block.kind, block.kind: "".join(block.pieces), **signature}


async def count_tokens(
    gateway: Gateway, request: RenderedRequest, connection: Connection, context: RequestContext
) -> None:
    await connection.send_json({"input_tokens": len(await gateway.tokenize(request, context))})
