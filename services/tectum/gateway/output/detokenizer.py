"""Token ids to text, as they stream: whole characters only, and no part of a stop string.

It works on each token's bytes. The tokenizer's own decoder can change text that has already been
sent, when a run of byte tokens turns out not to be UTF-8.
"""

import codecs
import re
from collections.abc import Sequence

from tokenizers import Tokenizer

# Byte-level vocabularies spell printable bytes as themselves, and number the rest from 256.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_CHARACTER = {byte: byte for byte in _PRINTABLE} | {
    256 + rank: byte for rank, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class TokenBytes:
    """For byte-level vocabularies, and for SentencePiece's."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        self.is_byte_level = "ByteLevel" in repr(tokenizer.decoder)

    def is_special(self, token_id: int) -> bool:
        return token_id in self._added and self._added[token_id].special

    def bytes_of(self, token_id: int) -> bytes:
        piece: str = self._tokenizer.id_to_token(token_id) or ""  # Tables are often padded.
        if token_id in self._added:
            return piece.encode()
        if self.is_byte_level:
            return piece.translate(_BYTE_OF_CHARACTER).encode("latin-1", errors="replace")
        if match := _FALLBACK_BYTE.fullmatch(piece):
            return bytes.fromhex(match[1])
        return piece.replace("▁", " ").encode()

    def text_and_bytes(self, token_id: int) -> tuple[str, bytes]:
        """One token's text and its exact bytes, which may be part of a character."""
        exact = self.bytes_of(token_id)
        return exact.decode(errors="replace"), exact


class Detokenizer:
    def __init__(
        self,
        token_bytes: TokenBytes,
        stops: Sequence[str] = (),
        *,
        continues_text: bool = False,
        keep_stop: bool = False,
        skip_special_tokens: bool = True,
    ) -> None:
        self.stopped_by: str | None = None
        self._token_bytes = token_bytes
        self._stops = stops
        self._keep_stop = keep_stop
        self._skip_special_tokens = skip_special_tokens
        self._drop_space = not (
            continues_text or token_bytes.is_byte_level
        )  # SentencePiece adds one.
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def add(self, token_id: int, *, may_stop: bool = True) -> str:
        """The text that can now be sent."""
        if self._skip_special_tokens and self._token_bytes.is_special(token_id):
            return ""
        text = self._utf8.decode(self._token_bytes.bytes_of(token_id))
        if text and self._drop_space:
            text, self._drop_space = text.removeprefix(" "), False
        return self._release(text, may_stop)

    def flush(self) -> str:
        """What is left when the choice ends."""
        if self.stopped_by:
            return ""
        text = self._release(self._utf8.decode(b"", final=True), True)
        return text + self._held

    def _release(self, text: str, may_stop: bool) -> str:
        text = self._held + text
        found = [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found and may_stop:
            (start, self.stopped_by), self._held = min(found), ""
            return text[: start + self._keep_stop * len(self.stopped_by)]
        safe = min((start_of_partial(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]


def start_of_partial(text: str, stop: str) -> int:
    """Where the longest end of the text that could grow into `stop` begins."""
    starts = range(max(0, len(text) - len(stop) + 1), len(text))
    return next((start for start in starts if stop.startswith(text[start:])), len(text))
