"""Response bodies for chat and for completions, whole or as the chunks of a stream."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import ClassVar

from tectum.gateway.generation.generation import Generation, Usage
from tectum.gateway.output.choices import Delta
from tectum.gateway.output.detokenizer import Detokenizer, TokenBytes
from tectum.gateway.request import Json
from tectum.protocol.sampling import Token

_LEAST_LOGPROB = -9999.0  # JSON has no infinity; this is OpenAI's stand-in.


@dataclass
class _Sent:
    characters: int = 0
    tool_calls: int = 0


class ResponseBuilder(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self,
        request_id: str,
        model: str,
        token_bytes: TokenBytes,
        *,
        logprobs: bool,
        token_ids: bool,
        echo: bool,
    ) -> None:
        self._head = {
            "id": f"{self.id_prefix}-{request_id}",
            "created": int(time.time()),
            "model": model,
        }
        self._token_bytes = token_bytes
        self._with_logprobs = logprobs
        self._with_token_ids = token_ids
        self._echo = echo
        self._sent: dict[int, _Sent] = {}  # For each choice that has begun.

    def whole(self, choices: list[Json], usages: Sequence[Usage]) -> Json:
        return self._head | {"object": self.whole_object, "choices": choices, "usage": _sum(usages)}

    def chunk(self, choices: list[Json], usages: Sequence[Usage] = ()) -> Json:
        usage = {"usage": _sum(usages)} if usages else {}
        return self._head | {"object": self.chunk_object, "choices": choices, **usage}

    def choice(
        self, index: int, deltas: Sequence[Delta], generation: Generation, *, streamed: bool
    ) -> Json:
        last, begins = deltas[-1], index not in self._sent
        sent = self._sent.setdefault(index, _Sent())
        shown = [*self._echoed(generation), *deltas] if begins and self._echo else deltas
        choice: Json = {
            "index": index,
            **self._content(shown, sent, streamed=streamed, begins=begins),
            "logprobs": self._logprobs(shown, sent, begins=begins) if self._with_logprobs else None,
            "finish_reason": last.finish.value if last.finish else None,
        }
        sent.characters += sum(len(delta.text) for delta in shown)
        sent.tool_calls += sum(len(delta.tool_calls) for delta in shown)
        if last.stop_reason is not None:
            choice["stop_reason"] = last.stop_reason
        if self._with_token_ids:
            choice["token_ids"] = [delta.token.id for delta in deltas if delta.token]
            if begins:
                choice["prompt_token_ids"] = generation.prompt_token_ids
        return choice

    @abstractmethod
    def _content(
        self, deltas: Sequence[Delta], sent: _Sent, *, streamed: bool, begins: bool
    ) -> Json: ...

    @abstractmethod
    def _logprobs(self, deltas: Sequence[Delta], sent: _Sent, *, begins: bool) -> Json: ...

    def _echoed(self, generation: Generation) -> list[Delta]:
        """The prompt, as if it had been generated."""
        ids, written = generation.prompt_token_ids, generation.prompt_text
        tokens = [Token(ids[0]), *(generation.prompt_logprobs or map(Token, ids[1:]))]
        # Text is echoed as it was written, without a BOS that the tokenizer added.
        first, _ = self._token_bytes.text_and_bytes(ids[0])
        added = self._token_bytes.is_special(ids[0]) and not (written or first).startswith(first)
        text = Detokenizer(self._token_bytes, skip_special_tokens=False)
        pieces = [""] * added + [text.add(token_id) for token_id in ids[added:]]
        pieces[-1] += text.flush()
        return [Delta(0, piece, token, None) for piece, token in zip(pieces, tokens, strict=True)]

    def _entry(self, token_id: int, logprob: float) -> Json:
        text, exact = self._token_bytes.text_and_bytes(token_id)
        return {"token": text, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": list(exact)}

    def _entries(self, deltas: Sequence[Delta]) -> list[Json]:
        return [
            self._entry(token.id, token.logprob)
            | {"top_logprobs": [self._entry(*other) for other in token.alternatives]}
            for delta in deltas
            if (token := delta.token)
        ]


class ChatResponseBuilder(ResponseBuilder):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(
        self, deltas: Sequence[Delta], sent: _Sent, *, streamed: bool, begins: bool
    ) -> Json:
        message: Json = {"role": "assistant"} if begins else {}
        message["content"] = "".join(delta.text for delta in deltas)
        if calls := [call for delta in deltas for call in delta.tool_calls]:
            message["content"] = message["content"] or None
            message["tool_calls"] = [
                ({"index": number} if streamed else {})
                | {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for number, call in enumerate(calls, start=sent.tool_calls)
            ]
        return {"delta" if streamed else "message": message}

    def _logprobs(self, deltas: Sequence[Delta], sent: _Sent, *, begins: bool) -> Json:
        return {"content": self._entries(deltas)}


class CompletionResponseBuilder(ResponseBuilder):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def _content(
        self, deltas: Sequence[Delta], sent: _Sent, *, streamed: bool, begins: bool
    ) -> Json:
        return {"text": "".join(delta.text for delta in deltas)}

    def _logprobs(self, deltas: Sequence[Delta], sent: _Sent, *, begins: bool) -> Json:
        entries = self._entries(deltas)
        offsets = accumulate((len(delta.text) for delta in deltas), initial=sent.characters)
        logprobs: Json = {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {top["token"]: top["logprob"] for top in [*entry["top_logprobs"], entry]}
                for entry in entries
            ],
            "text_offset": list(offsets)[: len(entries)],
        }
        if begins and self._echo:  # Nothing predicts a prompt's first token.
            logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
        return logprobs


def _sum(usages: Sequence[Usage]) -> Json:
    prompt = sum(usage.prompt_tokens for usage in usages)
    completion = sum(usage.completion_tokens for usage in usages)
    details: Json = {"cached_tokens": sum(usage.cached_tokens for usage in usages)}
    if frames := [count for usage in usages for count in usage.video_frames]:
        details["video_frames"] = frames
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": details,
    }
