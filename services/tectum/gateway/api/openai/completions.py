"""Response bodies for chat and for completions, whole or as the chunks of a stream."""

import asyncio
import json
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from json.encoder import encode_basestring_ascii as json_string
from typing import ClassVar

from tectum.gateway.api.http.lazy_json import NUMBERS_STEP, LazyArray, array_of, token_id_array
from tectum.gateway.api.http.usage import prompt_details
from tectum.gateway.generation.generation import Generation
from tectum.gateway.generation.usage import Usage
from tectum.gateway.output.choices import Delta
from tectum.gateway.output.detokenizer import Detokenizer, TokenBytes
from tectum.gateway.output.tools.calls import ToolCallDelta, merged
from tectum.gateway.request import Json
from tectum.protocol.sampling import Token

_MIN_LOGPROB = -9999.0  # JSON has no infinity, and this is what OpenAI sends in its place.
LOGPROBS_STEP = 32  # So many are built and encoded at a time, which takes a few milliseconds.


@dataclass
class _SentSoFar:
    """What one choice's earlier chunks held, which offsets count on from."""

    chunks: int = 0
    characters: int = 0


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
        self._echoes: dict[Generation, list[Delta]] = {}
        self._sent: defaultdict[int, _SentSoFar] = defaultdict(_SentSoFar)  # By choice index.
        self._first_only: Json = {}  # Fields of the whole response, or of a stream's first chunk.
        empty_chunk = {**self._common_fields, "object": self.chunk_object, "choices": []}
        self._chunk_opening = json.dumps(empty_chunk, separators=(",", ":")).removesuffix("]}")

    def show_prompt_token_ids(self, generation: Generation) -> None:
        """Put them beside the choices too, which is where vLLM has them in a chat."""
        self._first_only["prompt_token_ids"] = token_id_array(generation.prompt_token_ids)

    async def echo(self, generation: Generation) -> None:
        """Begin each of its choices with the prompt. Call it once the first deltas have come."""
        self._echoes[generation] = await asyncio.to_thread(self._echoed, generation)

    def full_response(self, choices: list[Json] | LazyArray, usages: Sequence[Usage]) -> Json:
        return {
            **self._common_fields,
            "object": self.response_object,
            "choices": choices,
            "usage": total_usage(usages),
            **self._first_only,
        }

    def chunk(self, choices: list[Json], usages: Sequence[Usage] = ()) -> Json:
        chunk = {**self._common_fields, "object": self.chunk_object, "choices": choices}
        chunk |= self._first_only
        self._first_only = {}
        if usages:
            chunk["usage"] = total_usage(usages)
        return chunk

    def choice(self, index: int, deltas: Sequence[Delta], generation: Generation) -> Json:
        """A choice's next deltas in a stream, or all of its deltas otherwise."""
        sent = self._sent[index]
        is_first = sent.chunks == 0
        echoed = self._echoes.get(generation, []) if is_first else []
        shown = [*echoed, *deltas]
        last = deltas[-1]
        choice: Json = {
            "index": index,
            **self._content(shown, sent),
            "logprobs": None,
            "finish_reason": last.finish.value if last.finish else None,
        }
        if self._with_logprobs:
            choice["logprobs"] = self._logprobs(shown, sent.characters, is_echoed=bool(echoed))
        if last.stop_reason is not None:
            choice["stop_reason"] = last.stop_reason
        if self._with_token_ids:
            choice["token_ids"] = [delta.token.id for delta in deltas if delta.token]
            if is_first:
                choice["prompt_token_ids"] = token_id_array(generation.prompt_token_ids)
        sent.chunks += 1
        sent.characters += sum(len(delta.text) for delta in shown)
        return choice

    def try_plain_chunk(
        self, try_send: Callable[[str], bool], index: int, deltas: Sequence[Delta]
    ) -> bool:
        """Send the JSON of `chunk([choice(...)])` without building it, if it has only more text."""
        sent = self._sent[index]
        if not sent.chunks or self._with_logprobs or self._with_token_ids or deltas[-1].finish:
            return False
        text = reasoning = ""
        for delta in deltas:
            if delta.tool_call_deltas:
                return False
            text += delta.text
            reasoning += delta.reasoning or ""
        content = self._encode_content(text, reasoning)
        choice = f'{{"index":{index},{content},"logprobs":null,"finish_reason":null}}'
        if not try_send(f"{self._chunk_opening}{choice}]}}"):
            return False
        sent.chunks += 1
        sent.characters += len(text)
        return True

    @abstractmethod
    def _content(self, deltas: Sequence[Delta], sent: _SentSoFar) -> Json: ...

    @abstractmethod
    def _encode_content(self, text: str, reasoning: str) -> str:
        """The members that `_content` gives in the middle of a stream."""

    @abstractmethod
    def _logprobs(self, deltas: Sequence[Delta], offset: int, *, is_echoed: bool) -> Json: ...

    def _echoed(self, generation: Generation) -> list[Delta]:
        """The prompt, as if it had been generated."""
        first_id, *later_ids = generation.prompt_token_ids.tolist()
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
        first_id = int(generation.prompt_token_ids[0])
        if not generation.prompt_text_start or not self._token_bytes.is_special(first_id):
            return False
        first_text, _ = self._token_bytes.text_and_bytes(first_id)
        return not generation.prompt_text_start.startswith(first_text)


class ChatResponseBuilder(ResponseBuilder):
    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _content(self, deltas: Sequence[Delta], sent: _SentSoFar) -> Json:
        message: Json = {"role": "assistant"} if sent.chunks == 0 else {}
        message["content"] = "".join(delta.text for delta in deltas)
        reasoning = "".join(delta.reasoning or "" for delta in deltas)
        if reasoning or (not self._stream and deltas[-1].reasoning is not None):
            # Clients know it under either name.
            message["reasoning"] = message["reasoning_content"] = reasoning or None
        if calls := merged(call for delta in deltas for call in delta.tool_call_deltas):
            message["content"] = message["content"] or None
            message["tool_calls"] = [self._tool_call(call) for call in calls]
        return {"delta" if self._stream else "message": message}

    def _encode_content(self, text: str, reasoning: str) -> str:
        members = f'"content":{json_string(text)}'
        if reasoning:
            encoded = json_string(reasoning)
            members += f',"reasoning":{encoded},"reasoning_content":{encoded}'
        return f'"delta":{{{members}}}'

    def _tool_call(self, call: ToolCallDelta) -> Json:
        if not call.id:  # Clients join every string in a call's pieces, its id and name too.
            return {"index": call.index, "function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        entry = {"id": call.id, "type": "function", "function": function}
        return {"index": call.index, **entry} if self._stream else entry

    def _logprobs(self, deltas: Sequence[Delta], offset: int, *, is_echoed: bool) -> Json:
        entry = partial(logprob_with_alternatives, self._token_bytes)
        return {"content": array_of(entry, _tokens_of(deltas), LOGPROBS_STEP)}


class CompletionResponseBuilder(ResponseBuilder):
    id_prefix = "cmpl"
    response_object = "text_completion"
    chunk_object = "text_completion"

    def _content(self, deltas: Sequence[Delta], sent: _SentSoFar) -> Json:
        return {"text": "".join(delta.text for delta in deltas)}

    def _encode_content(self, text: str, reasoning: str) -> str:
        return f'"text":{json_string(text)}'

    def _logprobs(self, deltas: Sequence[Delta], offset: int, *, is_echoed: bool) -> Json:
        tokens = _tokens_of(deltas)
        unpredicted = tokens[0] if is_echoed else None  # Nothing predicts a prompt's first token.
        offsets = accumulate((len(delta.text) for delta in deltas), initial=offset)

        def logprob(token: Token) -> float | None:
            return None if token is unpredicted else max(token.logprob, _MIN_LOGPROB)

        def top_logprobs(token: Token) -> Json | None:
            if token is unpredicted:
                return None
            pairs = [*token.alternatives, (token.id, token.logprob)]
            return {self._text_of(token_id): max(value, _MIN_LOGPROB) for token_id, value in pairs}

        return {
            "tokens": array_of(lambda token: self._text_of(token.id), tokens, NUMBERS_STEP),
            "token_logprobs": array_of(logprob, tokens, NUMBERS_STEP),
            "top_logprobs": array_of(top_logprobs, tokens, LOGPROBS_STEP),
            "text_offset": array_of(int, list(offsets)[: len(tokens)], NUMBERS_STEP),
        }

    def _text_of(self, token_id: int) -> str:
        text, _ = self._token_bytes.text_and_bytes(token_id)
        return text


def logprob_with_alternatives(token_bytes: TokenBytes, token: Token) -> Json:
    top = [_logprob_entry(token_bytes, *alternative) for alternative in token.alternatives]
    return _logprob_entry(token_bytes, token.id, token.logprob) | {"top_logprobs": top}


def _logprob_entry(token_bytes: TokenBytes, token_id: int, logprob: float) -> Json:
    text, exact = token_bytes.text_and_bytes(token_id)
    return {"token": text, "logprob": max(logprob, _MIN_LOGPROB), "bytes": list(exact)}


def _tokens_of(deltas: Sequence[Delta]) -> list[Token]:
    return [delta.token for delta in deltas if delta.token]


def total_usage(usages: Sequence[Usage]) -> Json:
    prompt_tokens = sum(usage.prompt_tokens for usage in usages)
    completion_tokens = sum(usage.completion_tokens for usage in usages)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": prompt_details(usages),
        "completion_tokens_details": {
            "reasoning_tokens": sum(usage.reasoning_tokens for usage in usages)
        },
    }
