"""Token ids to text, as they stream: whole characters only.

It works on each token's bytes. The tokenizer's own decoder can change text that has already been
sent, when a run of byte tokens turns out not to be UTF-8.
"""

import codecs
import re
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache

from tokenizers import Tokenizer

# GPT-2's byte-level BPE writes a printable byte as the character with that code, and the other
# bytes, in order, as the characters from 256 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF_CHARACTER = {byte: byte for byte in _PRINTABLE} | dict(enumerate(_UNPRINTABLE, start=256))
# SentencePiece's token for one byte of a character that it has no piece for.
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
_CACHED_TOKENS = 2**15
# It follows a tag that was written as its own token, where a parser must tell that from other
# tokens that spell the tag. Decoding UTF-8 never gives a surrogate, so no text has one.
TOKEN_MARK = "\ud802"


class TokenBytes:
    """The bytes that each token stands for, in a byte-level BPE or a SentencePiece vocabulary."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        self.is_byte_level = "ByteLevel" in repr(tokenizer.decoder)
        # Llama's SentencePiece puts a space before a text's first word, and Gemma's does not.
        decoder = tokenizer.decoder
        self.has_prefix_space = not self.is_byte_level and (
            decoder is None or decoder.decode(["▁a"]) != " a"
        )
        # With logprobs, this is asked for 21 tokens in the place of each one.
        self.text_and_bytes = lru_cache(_CACHED_TOKENS)(self._text_and_bytes)
        # The vocabulary bounds it. A cache that evicts would touch far more memory for a hit.
        self.ordinary_text = cache(self._ordinary_text)

    def is_special(self, token_id: int) -> bool:
        return token_id in self._added and self._added[token_id].special

    def id_of(self, token: str) -> int | None:
        token_id: int | None = self._tokenizer.token_to_id(token)
        return token_id

    def bytes_of(self, token_id: int) -> bytes:
        # A model's embedding table is often padded, so it can sample ids that have no token.
        piece: str = self._tokenizer.id_to_token(token_id) or ""
        if self.is_special(token_id) or (self.is_byte_level and token_id in self._added):
            return piece.encode()
        if self.is_byte_level:
            return piece.translate(_BYTE_OF_CHARACTER).encode("latin-1", errors="replace")
        if match := _FALLBACK_BYTE.fullmatch(piece):
            return bytes.fromhex(match[1])
        return piece.replace("▁", " ").encode()

    def _text_and_bytes(self, token_id: int) -> tuple[str, bytes]:
        """One token's text and its exact bytes, which may be part of a character."""
        exact = self.bytes_of(token_id)
        return exact.decode(errors="replace"), exact

    def _ordinary_text(self, token_id: int) -> str:
        """The text of a token that is whole characters and is not special. Otherwise, nothing."""
        try:
            return "" if self.is_special(token_id) else self.bytes_of(token_id).decode()
        except UnicodeDecodeError:
            return ""


class Detokenizer:
    """Incremental detokenization for one choice."""

    def __init__(
        self,
        token_bytes: TokenBytes,
        *,
        continues_text: bool = False,
        skip_special_tokens: bool = True,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        """`tags` are tokens that are never skipped, each with the text to give for it."""
        self._token_bytes = token_bytes
        self._skip_special_tokens = skip_special_tokens
        self._tags = {token_bytes.id_of(tag): text for tag, text in (tags or {}).items()}
        self._strip_leading_space = token_bytes.has_prefix_space and not continues_text
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._is_in_mid_character = False

    def add(self, token_id: int) -> str:
        """The characters that this token completes."""
        if token_id in self._tags:
            return self.flush() + self._tags[token_id]
        text = "" if self._is_in_mid_character else self._token_bytes.ordinary_text(token_id)
        if not text:
            if self._skip_special_tokens and self._token_bytes.is_special(token_id):
                return ""
            text = self._utf8.decode(self._token_bytes.bytes_of(token_id))
            pending, _ = self._utf8.getstate()
            self._is_in_mid_character = bool(pending)
        if text and self._strip_leading_space:
            text = text.removeprefix(" ")
            self._strip_leading_space = False
        return text

    def plain_text(self, token_ids: Sequence[int]) -> str | None:
        """What `add` would give for all of these, if that would change nothing here."""
        if self._is_in_mid_character or self._strip_leading_space:
            return None
        texts = list(map(self._token_bytes.ordinary_text, token_ids))
        return "".join(texts) if all(texts) and self._tags.keys().isdisjoint(token_ids) else None

    def flush(self) -> str:
        """What is left when the choice ends."""
        return self._utf8.decode(b"", final=True)


def unmarked(text: str) -> str:
    return text.replace(TOKEN_MARK, "")
