"""The model's tokenizer, used so that a client's text stays text.

A client's text is escaped before the template sees it. Every control token left in the rendered
prompt is then the template's or the family's own. Those are respelled with a secret, and the
result goes to a tokenizer that knows only the secret spellings.
"""

import re
import secrets
from collections.abc import Iterable

from tokenizers import AddedToken, Tokenizer

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.loading.vocabulary import load_tokenizer, stop_token_ids


class ChatTokenizer:
    def __init__(self, checkpoint: Checkpoint, placeholders: Iterable[str] = ()) -> None:
        self.hf = load_tokenizer(checkpoint)
        self.backend: Tokenizer = self.hf.backend_tokenizer
        self.longest_token = max(map(len, self.backend.get_vocab()))
        self.stop_token_ids = stop_token_ids(checkpoint, self.hf)

        # Plain letters and digits, so that it passes through a template's tojson unchanged.
        self._break = secret = f"z{secrets.token_hex(12)}"
        added, placeholders = self.backend.get_added_tokens_decoder(), set(placeholders)
        controls = {i: t for i, t in added.items() if t.special or t.content in placeholders}
        self._aliases = {t.content: f"\ue001{secret[1:]}:{i}\ue001" for i, t in controls.items()}
        self._controls = re.compile(any_of(self._aliases))
        reserved = {*self._aliases, *placeholders}
        self._reserved = re.compile(f"(?={any_of(reserved)}).", re.DOTALL)
        self._beginnings = {word[:end] for word in reserved for end in range(1, len(word))}
        self._longest_reserved = max(map(len, reserved), default=0)

        self._guarded: Tokenizer = Tokenizer.from_str(self.backend.to_str())
        self._guarded.add_special_tokens([t.content for t in controls.values() if not t.special])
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

    def is_control(self, text: str) -> bool:
        return text in self._aliases

    def escape(self, text: str) -> str:
        """Break up control tokens and placeholders, and one that the next part could complete."""
        text = self._reserved.sub(lambda match: match[0] + self._break, text)
        end = len(text.rstrip())  # Templates may trim.
        for start in range(max(0, end - self._longest_reserved), end):
            if text[start:end] in self._beginnings:
                return text[:end] + self._break + text[end:]
        return text

    def unescape(self, text: str) -> str:
        return text.replace(self._break, "")

    def encode_rendered(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        add = add_special_tokens and not self._has_bos(text)
        text = self._controls.sub(lambda match: self._aliases[match[0]], text)
        ids = _encode(self._guarded, self.unescape(text), add_special_tokens=add)
        return [self._real_ids.get(token_id, token_id) for token_id in ids]

    def encode_raw(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """A prompt in which the client writes its own control tokens."""
        return _encode(
            self.backend, text, add_special_tokens=add_special_tokens and not self._has_bos(text)
        )

    def _has_bos(self, text: str) -> bool:
        return bool(self.hf.bos_token) and text.startswith(self.hf.bos_token)


def _encode(tokenizer: Tokenizer, text: str, *, add_special_tokens: bool) -> list[int]:
    # Only the batch call releases the GIL.
    return list(tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)


def any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of the words that stands at a place."""
    return "|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)"
