"""Turns the unquoted value of an XML parameter into JSON, as early as its type allows."""

import json

from tectum.gateway.output.text_reader import Sink, take_joined
from tectum.gateway.output.tools.calls import NOT_JSON, parse_json
from tectum.gateway.output.tools.parameter_types import Kind, ValueType, kind_of

# The template writes booleans and nulls as Python prints them, so the models do too.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_LONGEST_WORD = len("false")
_FIRST_CHARACTERS = {
    Kind.NUMBER: "-0123456789",
    Kind.OBJECT: "{",
    Kind.ARRAY: "[",
}
_CONTAINERS = (Kind.OBJECT, Kind.ARRAY)


class ValueWriter:
    """Strings, objects and arrays stream. What could still be of two types is held until it ends.

    A value that fits none of its types is passed on as it is, for the tool to complain of.
    """

    def __init__(self, value_type: ValueType, sink: Sink) -> None:
        self._type = value_type
        self._sink = sink
        self._newline = ""  # Held back, because the one before the closing tag is layout.
        self._held_back: list[str] = []
        self._length = 0
        self._is_string = False
        self._container: _ContainerWriter | None = None

    @property
    def is_inside_json_string(self) -> bool:
        """A JSON string never spans lines, so after a newline it was left unclosed."""
        return bool(self._container and self._container.quote and not self._newline)

    def add(self, text: str) -> None:
        text = self._newline + text
        self._newline = "\n" if text.endswith("\n") else ""
        text = text.removesuffix("\n")
        if not self._length and Kind.STRING not in self._type.kinds:
            text = text.lstrip()
        if not text:
            return
        self._held_back.append(text)
        self._length += len(text)
        if not (self._is_string or self._container):
            self._choose_how_to_stream(first=self._held_back[0][0])
        if self._is_string:
            self._sink(_escaped(take_joined(self._held_back)))
        elif self._container:
            self._sink(self._container.convert(take_joined(self._held_back)))

    def end(self, *, is_cut: bool = False) -> None:
        """A string that was cut off gets no closing quote."""
        if self._container:
            self._sink(self._container.take_word())
            return
        if not self._is_string:
            text = "".join(self._held_back)
            if (converted := self._as_other_than_bare_string(text)) is not None:
                self._sink(converted)
                return
            self._sink('"' + _escaped(text))
        if not is_cut:
            self._sink('"')

    def _choose_how_to_stream(self, first: str) -> None:
        kinds = self._type.kinds
        if Kind.STRING not in kinds:
            if any(kind in kinds and first == _FIRST_CHARACTERS[kind] for kind in _CONTAINERS):
                self._container = _ContainerWriter()
            return
        may_be_word = self._length <= _LONGEST_WORD and bool(kinds & {Kind.BOOLEAN, Kind.NULL})
        if not (may_be_word or self._may_begin_json(first)):
            self._is_string = True
            self._sink('"')

    def _may_begin_json(self, first: str) -> bool:
        if first == '"':
            return self._type.quotes_strings
        return any(first in _FIRST_CHARACTERS.get(kind, "") for kind in self._type.kinds)

    def _as_other_than_bare_string(self, text: str) -> str | None:
        kinds = self._type.kinds
        if Kind.STRING not in kinds:
            text = text.strip()
            text = _PYTHON_WORDS.get(text.capitalize(), text)
            return None if parse_json(text) is NOT_JSON else text
        if any(text in strings for strings in self._type.listed_strings):
            return None
        text = _PYTHON_WORDS.get(text, text)
        value = parse_json(text)
        if value is NOT_JSON or kind_of(value) not in kinds:
            return None
        if text in _PYTHON_WORDS.values() or self._may_begin_json(text[0]):
            return text.rstrip()
        return None


class _ContainerWriter:
    """Passes JSON on unchanged, and rewrites Python's quotes and words, which models also use."""

    def __init__(self) -> None:
        self.quote = ""  # The one that opened the string that it is in.
        self._is_escaped = False
        self._word: list[str] = []

    def convert(self, text: str) -> str:
        return "".join(
            self._inside_string(character) if self.quote else self._outside_string(character)
            for character in text
        )

    def take_word(self) -> str:
        word = take_joined(self._word)
        return _PYTHON_WORDS.get(word, word)

    def _outside_string(self, character: str) -> str:
        if character.isalpha():
            self._word.append(character)
            return ""
        if character in "\"'":
            self.quote = character
            character = '"'
        return self.take_word() + character

    def _inside_string(self, character: str) -> str:
        if self._is_escaped:
            self._is_escaped = False
            return character if character == "'" else "\\" + character
        if character == "\\":
            self._is_escaped = True
            return ""
        if character == self.quote:
            self.quote = ""
            return '"'
        return _escaped(character)


def _escaped(text: str) -> str:
    """As it stands between the quotes of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]
