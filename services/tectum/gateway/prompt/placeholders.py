"""A prompt split at its placeholders, which mark where its images and videos go."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from tectum.gateway.prompt.tokenizer import ChatTokenizer, any_of
from tectum.gateway.request import MediaPart, RawPrompt
from tectum.models.planner import MediaKind
from tectum.runtime.errors import InvalidRequest

Placeholders = Mapping[str, MediaKind]  # By their text, such as "<image>".


@dataclass(frozen=True)
class SplitPrompt(ABC):
    segments: Sequence[str]  # What stands before, between and after the placeholders.
    kinds: Sequence[MediaKind]  # Of each placeholder.

    @abstractmethod
    def tokenize(self, tokenizer: ChatTokenizer, replacements: Sequence[str] = ()) -> list[int]:
        """The prompt's token ids, with the given text in the place of each placeholder."""

    @property
    def length(self) -> int:
        return sum(len(segment) for segment in self.segments)

    def match_parts(self, parts: Sequence[MediaPart], subject: str) -> list[int]:
        """The index of the part that goes in each placeholder.

        Parts of one kind keep their order, but a template may put all images before the videos.
        """
        found = Counter(self.kinds)
        given = Counter(part.kind for part in parts)
        for kind in MediaKind:
            if found[kind] != given[kind]:
                raise InvalidRequest(
                    f"{subject} has {found[kind]} {kind} placeholders, but the request has "
                    f"{given[kind]} {kind}s"
                )
        unplaced = {
            kind: iter([index for index, part in enumerate(parts) if part.kind is kind])
            for kind in given
        }
        return [next(unplaced[kind]) for kind in self.kinds]

    def _pieces(self, replacements: Sequence[str]) -> list[str]:
        pieces = [self.segments[0]]
        for replacement, segment in zip(replacements, self.segments[1:], strict=True):
            pieces += [replacement, segment]
        return pieces


@dataclass(frozen=True)
class _SplitChat(SplitPrompt):
    add_special_tokens: bool

    def tokenize(self, tokenizer: ChatTokenizer, replacements: Sequence[str] = ()) -> list[int]:
        text = "".join(self._pieces(replacements))
        return tokenizer.encode_rendered(text, add_special_tokens=self.add_special_tokens)


@dataclass(frozen=True)
class _SplitText(SplitPrompt):
    add_special_tokens: bool

    def tokenize(self, tokenizer: ChatTokenizer, replacements: Sequence[str] = ()) -> list[int]:
        text = "".join(self._pieces(replacements))
        return tokenizer.encode_raw(text, add_special_tokens=self.add_special_tokens)


@dataclass(frozen=True)
class _SplitTokenIds(SplitPrompt):
    """Its segments hold token ids as characters: see `_ids_as_characters`."""

    merges_newlines: bool

    def tokenize(self, tokenizer: ChatTokenizer, replacements: Sequence[str] = ()) -> list[int]:
        encoded = [_encode_as_characters(text, tokenizer) for text in replacements]
        pieces = ([ord(character) for character in piece] for piece in self._pieces(encoded))
        if self.merges_newlines:
            return _join_newlines(pieces, tokenizer)
        return [token_id for piece in pieces for token_id in piece]


def split_chat(
    rendered: str, placeholders: Placeholders, *, add_special_tokens: bool
) -> SplitPrompt:
    segments, kinds = _split(rendered, placeholders)
    return _SplitChat(segments, kinds, add_special_tokens)


def split_raw(
    prompt: RawPrompt,
    placeholders: Placeholders,
    tokenizer: ChatTokenizer,
    *,
    merges_newlines: bool,
) -> SplitPrompt:
    # Some placeholders, such as SmolVLM's <video>, are not control tokens. Those count as plain
    # text unless the request has an item of their kind.
    given = {part.kind for part in prompt.media}
    in_use = {
        text: kind
        for text, kind in placeholders.items()
        if kind in given or tokenizer.is_control(text)
    }
    if isinstance(prompt.content, str):
        segments, kinds = _split(prompt.content, in_use)
        return _SplitText(segments, kinds, prompt.add_special_tokens)
    encoded = {_encode_as_characters(text, tokenizer): kind for text, kind in in_use.items()}
    segments, kinds = _split(_ids_as_characters(prompt.content), encoded)
    return _SplitTokenIds(segments, kinds, merges_newlines)


def _split(text: str, placeholders: Placeholders) -> tuple[list[str], list[MediaKind]]:
    # With a group in the pattern, the matches are returned too, at the odd indices.
    pieces = re.split(f"({any_of(placeholders)})", text)
    return pieces[::2], [placeholders[placeholder] for placeholder in pieces[1::2]]


def _join_newlines(pieces: Iterable[list[int]], tokenizer: ChatTokenizer) -> list[int]:
    """Where one piece ends with newlines and the next begins with more, they are encoded as one."""

    def newline_tokens(token_ids: Iterable[int]) -> int:
        texts = (tokenizer.backend.decode([token_id]) for token_id in token_ids)
        return len([*takewhile(lambda text: set(text) == {"\n"}, texts)])

    joined: list[int] = []
    for piece in pieces:
        before, after = newline_tokens(reversed(joined)), newline_tokens(piece)
        if before and after:
            run = tokenizer.backend.decode(joined[-before:] + piece[:after])
            joined[-before:] = tokenizer.encode_raw(run, add_special_tokens=False) + piece[after:]
        else:
            joined += piece
    return joined


def _ids_as_characters(token_ids: Sequence[int]) -> str:
    """A string whose code points are the ids. Unicode has 1.1 million, more than any vocabulary.

    A placeholder can be several tokens long. In this form, the regular expression that finds it
    in text also finds it among token ids.
    """
    return "".join(chr(token_id) for token_id in token_ids)


def _encode_as_characters(text: str, tokenizer: ChatTokenizer) -> str:
    return _ids_as_characters(tokenizer.encode_raw(text, add_special_tokens=False))
