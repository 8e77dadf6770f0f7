"""The model's tokenizer and chat template, used so that a client's text stays text.

A client's text is escaped before the template sees it. Every control token left in the rendered
prompt is then the template's or the family's own. Those are respelled with a secret, and the
result goes to a tokenizer that knows only the secret spellings.
"""

import re
import secrets
from collections.abc import Iterable
from typing import Any

from jinja2 import TemplateError
from tokenizers import AddedToken, Tokenizer

from tectum.models.checkpoint import Checkpoint
from tectum.models.torchless import torch_hidden
from tectum.runtime.errors import InvalidRequest, StartupError


class ChatTokenizer:
    def __init__(self, checkpoint: Checkpoint, placeholders: Iterable[str]) -> None:
        self._reference = _load(checkpoint)
        self._template = checkpoint.read_json("chat_template.json").get("chat_template")
        self.raw: Tokenizer = self._reference.backend_tokenizer
        self.raw.no_truncation()
        self.raw.no_padding()
        self.longest_token = max(map(len, self.raw.get_vocab()))
        self.stop_token_ids = _stop_token_ids(checkpoint, self._reference.eos_token_id)

        secret = secrets.token_hex(12)
        self._break = f"\ue000{secret}\ue000"
        added = self.raw.get_added_tokens_decoder()
        controls = {token_id: token for token_id, token in added.items() if token.special}
        self._aliases = {t.content: f"\ue001{secret}:{i}\ue001" for i, t in controls.items()}
        self._controls = _any_of(self._aliases)
        reserved = {*self._aliases, *placeholders}
        self._reserved = _any_of(reserved)
        self._beginnings = {word[:end] for word in reserved for end in range(1, len(word))}
        self._longest_reserved = max(map(len, reserved), default=0)

        self._guarded: Tokenizer = Tokenizer.from_str(self.raw.to_str())
        self._guarded.encode_special_tokens = True  # That is: as ordinary characters.
        self._guarded.add_tokens(
            [
                AddedToken(
                    self._aliases[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=False
                )
                for t in controls.values()
            ]
        )
        self._real_ids = {
            self._guarded.token_to_id(self._aliases[token.content]): token_id
            for token_id, token in controls.items()
        }

    def escape(self, text: str) -> str:
        """Break up control tokens and placeholders, and one that the next part could complete."""
        text = self._reserved.sub(lambda match: match[0][0] + self._break + match[0][1:], text)
        end = len(text.rstrip())  # Templates may trim.
        for start in range(max(0, end - self._longest_reserved), end):
            if text[start:end] in self._beginnings:
                return text[:end] + self._break + text[end:]
        return text

    def render(self, messages: list[dict[str, Any]]) -> str:
        if not (self._template or self._reference.chat_template):
            raise InvalidRequest(
                "the model has no chat template; send a prompt to complete instead"
            )
        try:
            text = self._reference.apply_chat_template(
                messages, chat_template=self._template, add_generation_prompt=True, tokenize=False
            )
        except TemplateError as error:
            raise InvalidRequest(f"the chat template refused the messages: {error}") from None
        return str(text)

    def encode_rendered(self, text: str) -> list[int]:
        text = self._controls.sub(lambda match: self._aliases[match[0]], text)
        ids = _encode(self._guarded, text.replace(self._break, ""), add_special_tokens=False)
        return [self._real_ids.get(token_id, token_id) for token_id in ids]

    def encode_raw(self, text: str) -> list[int]:
        """A completion prompt, in which the client writes its own control tokens."""
        return _encode(self.raw, text, add_special_tokens=True)


def _encode(tokenizer: Tokenizer, text: str, *, add_special_tokens: bool) -> list[int]:
    # Only the batch call releases the GIL.
    return list(tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)


def _any_of(words: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)")


def _load(checkpoint: Checkpoint) -> Any:
    with torch_hidden():
        from transformers import AutoTokenizer

        try:
            return AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
        except Exception as error:
            raise StartupError(
                f"cannot load the tokenizer in {checkpoint.folder}: {error}"
            ) from None


def _stop_token_ids(checkpoint: Checkpoint, tokenizer_eos: int | None) -> frozenset[int]:
    listed = checkpoint.read_json("generation_config.json").get("eos_token_id")
    ids = [*(listed if isinstance(listed, list) else [listed]), tokenizer_eos]
    return frozenset(token_id for token_id in ids if token_id is not None)
