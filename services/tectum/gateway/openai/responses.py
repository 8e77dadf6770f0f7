"""Response bodies for chat and for completions, whole or as the chunks of a stream."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar

from tokenizers import Tokenizer

from tectum.gateway.detokenizer import spell
from tectum.gateway.generation import Delta, Usage

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # JSON has no infinity; this is OpenAI's stand-in.


class Format(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self, model: str, tokenizer: Tokenizer, *, logprobs: bool, token_ids: bool
    ) -> None:
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "created": int(time.time()),
            "model": model,
        }
        self._tokenizer = tokenizer
        self._with_logprobs = logprobs
        self._with_token_ids = token_ids
        self._characters: Counter[int] = Counter()  # Sent so far, for each choice that has begun.

    def whole(self, choices: list[Json], usages: Sequence[Usage]) -> Json:
        return self._head | {"object": self.whole_object, "choices": choices, "usage": _sum(usages)}

    def chunk(self, choice: Json) -> Json:
        return self._head | {"object": self.chunk_object, "choices": [choice]}

    def usage_chunk(self, usages: Sequence[Usage]) -> Json:
        return self._head | {"object": self.chunk_object, "choices": [], "usage": _sum(usages)}

    def choice(
        self, index: int, deltas: Sequence[Delta], prompt_token_ids: list[int], *, streamed: bool
    ) -> Json:
        text, finish = "".join(delta.text for delta in deltas), deltas[-1].finish
        begins, offset = index not in self._characters, self._characters[index]
        self._characters[index] += len(text)
        choice: Json = {
            "index": index,
            **self._content(text, streamed=streamed, begins=begins),
            "logprobs": self._logprobs(deltas, offset) if self._with_logprobs else None,
            "finish_reason": finish.value if finish else None,
        }
        if self._with_token_ids:
            choice["token_ids"] = [delta.token.id for delta in deltas]
            if begins:
                choice["prompt_token_ids"] = prompt_token_ids
        return choice

    @abstractmethod
    def _content(self, text: str, *, streamed: bool, begins: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, deltas: Sequence[Delta], offset: int) -> Json: ...

    def _entry(self, token_id: int, logprob: float) -> Json:
        text, exact = spell(self._tokenizer, token_id)
        return {"token": text, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": list(exact)}

    def _entries(self, delta: Delta) -> Json:
        top = [self._entry(*alternative) for alternative in delta.token.alternatives]
        return self._entry(delta.token.id, delta.token.logprob) | {"top_logprobs": top}


class ChatFormat(Format):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, text: str, *, streamed: bool, begins: bool) -> Json:
        message = {"role": "assistant", "content": text} if begins else {"content": text}
        return {"delta" if streamed else "message": message}

    def _logprobs(self, deltas: Sequence[Delta], offset: int) -> Json:
        return {"content": [self._entries(delta) for delta in deltas]}


class CompletionFormat(Format):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def _content(self, text: str, *, streamed: bool, begins: bool) -> Json:
        return {"text": text}

    def _logprobs(self, deltas: Sequence[Delta], offset: int) -> Json:
        entries = [self._entries(delta) for delta in deltas]
        offsets = []
        for delta in deltas:
            offsets.append(offset)
            offset += len(delta.text)
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {top["token"]: top["logprob"] for top in [*entry["top_logprobs"], entry]}
                for entry in entries
            ],
            "text_offset": offsets,
        }


def _sum(usages: Sequence[Usage]) -> Json:
    prompt = sum(usage.prompt_tokens for usage in usages)
    completion = sum(usage.completion_tokens for usage in usages)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in usages)},
    }
