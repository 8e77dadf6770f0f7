"""Token ids to text, as they stream: whole characters only, and no part of a stop string."""

import re
from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_REPLACEMENT = "\ufffd"

# Byte-level vocabularies spell printable bytes as themselves, and number the rest from 256.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], context: Sequence[int]) -> None:
        """`context` is the end of the prompt, which decides whether a leading space is kept."""
        self.stopped = False
        self._tokenizer = tokenizer
        self._stops = stops
        whole = not tokenizer.decode(list(context)).endswith(_REPLACEMENT)
        self._stream = DecodeStream(list(context) if whole else [], skip_special_tokens=True)
        self._undecoded: list[int] = []
        self._held = ""

    def add(self, token_id: int) -> str:
        """The text that can now be sent."""
        self._undecoded.append(token_id)
        text = self._stream.step(self._tokenizer, token_id)
        if text is None:
            return ""
        self._undecoded.clear()
        return self._release(text)

    def flush(self) -> str:
        """What is left when the choice ends."""
        if self.stopped:
            return ""
        text = self._release(self._tokenizer.decode(self._undecoded))
        return text + self._held

    def _release(self, text: str) -> str:
        text = self._held + text
        found = [start for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        safe = min((_start_of_partial(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]


def _start_of_partial(text: str, stop: str) -> int:
    starts = range(max(0, len(text) - len(stop) + 1), len(text))
    return next((start for start in starts if stop.startswith(text[start:])), len(text))


def spell(tokenizer: Tokenizer, token_id: int) -> tuple[str, bytes]:
    """One token's text and its exact bytes, which may be part of a character."""
    piece = tokenizer.id_to_token(token_id) or ""
    text = tokenizer.decode([token_id], skip_special_tokens=False)
    if match := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
        return text, bytes.fromhex(match[1])
    if _REPLACEMENT in text and all(character in _BYTE_OF_CHARACTER for character in piece):
        return text, bytes(_BYTE_OF_CHARACTER[character] for character in piece)
    if piece.startswith("▁"):  # SentencePiece's space, which decoding drops from a first token.
        text = piece.replace("▁", " ")
    return text, text.encode()
