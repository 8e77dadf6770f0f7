"""Response bodies for chat and for completions, whole or as the chunks of a stream."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import ClassVar

from tectum.gateway.generation.generation import Generation, Usage
from tectum.gateway.output.choices import Delta
from tectum.gateway.output.detokenizer import Detokenizer, TokenBytes
from tectum.gateway.request import Json, ToolCall
from tectum.protocol.sampling import Token

_MIN_LOGPROB = -9999.0  # JSON has no infinity, and this is what OpenAI sends in its place.


@dataclass
class _SentSoFar:
    """What one choice's earlier chunks held, which offsets and indices count on from."""

    chunks: int = 0
    characters: int = 0
    tool_calls: int = 0


class ResponseBuilder(ABC):
    id_prefix: ClassVar[str]
    response_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self,
        request_id: str,
        model: str,
        token_bytes: TokenBytes,
        *,
        stream: bool,
        logprobs: bool,
        token_ids: bool,
        echo: bool,
    ) -> None:
        self._common_fields = {
            "id": f"{self.id_prefix}-{request_id}",
            "created": int(time.time()),
            "model": model,
        }
        self._token_bytes = token_bytes
        self._stream = stream
        self._with_logprobs = logprobs
        self._with_token_ids = token_ids
        self._echo = echo
        self._sent: defaultdict[int, _SentSoFar] = defaultdict(_SentSoFar)  # By choice index.

    def full_response(self, choices: list[Json], usages: Sequence[Usage]) -> Json:
        return {
            **self._common_fields,
            "object": self.response_object,
            "choices": choices,
            "usage": _total_usage(usages),
        }

    def chunk(self, choices: list[Json], usages: Sequence[Usage] = ()) -> Json:
        chunk = {**self._common_fields, "object": self.chunk_object, "choices": choices}
        if usages:
            chunk["usage"] = _total_usage(usages)
        return chunk

    def choice(self, index: int, deltas: Sequence[Delta], generation: Generation) -> Json:
        """A choice's next deltas in a stream, or all of its deltas otherwise."""
        sent = self._sent[index]
        is_first = sent.chunks == 0
        shown = [*self._echoed(generation), *deltas] if is_first and self._echo else deltas
        last = deltas[-1]
        choice: Json = {
            "index": index,
            **self._content(shown, sent),
            "logprobs": self._logprobs(shown, sent) if self._with_logprobs else None,
            "finish_reason": last.finish.value if last.finish else None,
        }
        if last.stop_reason is not None:
            choice["stop_reason"] = last.stop_reason
        if self._with_token_ids:
            choice["token_ids"] = [delta.token.id for delta in deltas if delta.token]
            if is_first:
                choice["prompt_token_ids"] = generation.prompt_token_ids
        sent.chunks += 1
        sent.characters += sum(len(delta.text) for delta in shown)
        sent.tool_calls += sum(len(delta.tool_calls) for delta in shown)
        return choice

    @abstractmethod
    def _content(self, deltas: Sequence[Delta], sent: _SentSoFar) -> Json: ...

    @abstractmethod
    def _logprobs(self, deltas: Sequence[Delta], sent: _SentSoFar) -> Json: ...

    def _echoed(self, generation: Generation) -> list[Delta]:
        """The prompt, as if it had been generated."""
        first_id, *later_ids = generation.prompt_token_ids
        later_tokens = generation.prompt_logprobs or [Token(token_id) for token_id in later_ids]
        tokens = [Token(first_id), *later_tokens]
        detokenizer = Detokenizer(self._token_bytes, skip_special_tokens=False)
        texts = ["" if self._bos_was_added(generation) else detokenizer.add(first_id)]
        texts += [detokenizer.add(token_id) for token_id in later_ids]
        texts[-1] += detokenizer.flush()
        return [
            Delta(choice=0, text=text, token=token, finish=None)
            for text, token in zip(texts, tokens, strict=True)
        ]

    def _bos_was_added(self, generation: Generation) -> bool:
        """Whether the first token is the tokenizer's own, and so no part of the client's text."""
        first_id = generation.prompt_token_ids[0]
        if not generation.prompt_text or not self._token_bytes.is_special(first_id):
            return False
        first_text, _ = self._token_bytes.text_and_bytes(first_id)
        return not generation.prompt_text.startswith(first_text)

    def _logprob_entries(self, deltas: Sequence[Delta]) -> list[Json]:
        entries = []
        for delta in deltas:
            if token := delta.token:
                top = [self._logprob_entry(*alternative) for alternative in token.alternatives]
                entries.append(self._logprob_entry(token.id, token.logprob) | {"top_logprobs": top})
        return entries

    def _logprob_entry(self, token_id: int, logprob: float) -> Json:
        text, exact = self._token_bytes.text_and_bytes(token_id)
        return {"token": text, "logprob": max(logprob, _MIN_LOGPROB), "bytes": list(exact)}


class ChatResponseBuilder(ResponseBuilder):
    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _content(self, deltas: Sequence[Delta], sent: _SentSoFar) -> Json:
        message: Json = {"role": "assistant"} if sent.chunks == 0 else {}
        message["content"] = "".join(delta.text for delta in deltas)
        calls = [call for delta in deltas for call in delta.tool_calls]
        if calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = [
                self._tool_call(call, index) for index, call in enumerate(calls, sent.tool_calls)
            ]
        return {"delta" if self._stream else "message": message}

    def _tool_call(self, call: ToolCall, index: int) -> Json:
        function = {"name": call.name, "arguments": call.arguments}
        entry = {"id": call.id, "type": "function", "function": function}
        return {"index": index, **entry} if self._stream else entry

    def _logprobs(self, deltas: Sequence[Delta], sent: _SentSoFar) -> Json:
        return {"content": self._logprob_entries(deltas)}


class CompletionResponseBuilder(ResponseBuilder):
    id_prefix = "cmpl"
    response_object = "text_completion"
    chunk_object = "text_completion"

    def _content(self, deltas: Sequence[Delta], sent: _SentSoFar) -> Json:
        return {"text": "".join(delta.text for delta in deltas)}

    def _logprobs(self, deltas: Sequence[Delta], sent: _SentSoFar) -> Json:
        entries = self._logprob_entries(deltas)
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
        if sent.chunks == 0 and self._echo:  # Nothing predicts a prompt's first token.
            logprobs["token_logprobs"][0] = None
            logprobs["top_logprobs"][0] = None
        return logprobs


def _total_usage(usages: Sequence[Usage]) -> Json:
    prompt_tokens = sum(usage.prompt_tokens for usage in usages)
    completion_tokens = sum(usage.completion_tokens for usage in usages)
    details: Json = {"cached_tokens": sum(usage.cached_tokens for usage in usages)}
    if frames := [count for usage in usages for count in usage.video_frames]:
        details["video_frames"] = frames
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": details,
    }
