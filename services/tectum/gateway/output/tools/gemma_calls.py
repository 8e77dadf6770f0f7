"""Reads a call as Gemma 4 writes it, and writes its arguments as JSON.

    call:weather{city:<|"|>Oslo<|"|>,days:[1,2],units:{metric:true}}

Keys are bare, and a string stands between two quote tokens, with nothing in it escaped. Keys and
strings in JSON's quotes are read too: models slip into those, and a grammar may ask for them.
"""

import json
import re
from collections.abc import Container

from tectum.gateway.output.detokenizer import TOKEN_MARK, unmarked
from tectum.gateway.output.text_reader import Reading, Sink, TextReader
from tectum.gateway.output.tools.calls import CallInProgress, parse_json
from tectum.gateway.output.tools.json_calls import read_rest_of_string
from tectum.gateway.request import MAX_JSON_DEPTH

CALL_START = "<|tool_call>"
CALL_END = "<tool_call|>"
QUOTE = '<|"|>'
NAME_START = "call:"

_CLOSER_OF = {"{": "}", "[": "]"}
_TAGS = (CALL_START, CALL_END, QUOTE)
_OPENERS = (QUOTE, *_CLOSER_OF)
_AFTER_VALUE = (",", "}", "]")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
# The template's first revision shows the model a null as Python's None.
_JSON_OF_WORD = {
    **dict.fromkeys(("true", "True"), "true"),
    **dict.fromkeys(("false", "False"), "false"),
    **dict.fromkeys(("null", "None"), "null"),
}


def read_gemma_call(reader: TextReader, call: CallInProgress) -> Reading[bool]:
    """Returns whether the arguments ended in order. If they did not, they are left open."""
    yield from reader.skip()
    if not (yield from reader.accept(NAME_START)):
        return False
    name, mark = yield from _take_until(reader, ("{", "\n", *_TAGS))
    name = name.strip()
    if mark != "{" or name not in call.tools:
        return False
    call.begin(name)
    if not (yield from _ArgumentsReader(reader, call, call.tools[name].declared).read()):
        return False
    call.end_arguments()
    return True


class _ArgumentsReader:
    """Each method returns whether what it read was well formed.

    Nesting is kept in a list, because nested generators would make every token cost its depth.
    """

    def __init__(self, reader: TextReader, call: CallInProgress, declared: Container[str]) -> None:
        self._reader = reader
        self._call = call
        self._declared = declared
        self._closers: list[str] = []  # Of the objects and arrays that are open.
        self._separator = ""  # What must be written before the next member or item.

    def read(self) -> Reading[bool]:
        reader = self._reader
        is_well_formed = yield from self._read_value("")
        while is_well_formed and self._closers:
            yield from reader.skip()
            has_comma = yield from reader.accept(",")
            yield from reader.skip()
            if (yield from reader.accept(self._closers[-1])):
                self._write(self._closers.pop())
                self._separator = ", "
            elif has_comma != bool(self._separator):
                return False
            elif self._closers[-1] == "}":
                is_well_formed = yield from self._read_member()
            else:
                is_well_formed = yield from self._read_value(self._separator)
        return is_well_formed

    def _read_member(self) -> Reading[bool]:
        reader = self._reader
        key = yield from self._read_key()
        yield from reader.skip()
        if key is None or not (yield from reader.accept(":")):
            return False
        yield from reader.skip()
        if (yield from reader.peek()) == '"':
            return (yield from self._read_value(self._before_value(key)))
        # A bare key may have colons of its own, as xml:lang does, so this may be more of the key.
        word, mark = yield from _take_until(reader, (*_AFTER_VALUE, *_OPENERS, *_TAGS))
        word = word.rstrip()
        if mark in _OPENERS and (not word or word.endswith(":")):
            whole_key = f"{key}:{word}".removesuffix(":")
            return (yield from self._read_value(self._before_value(whole_key)))
        more_key, colon, last_word = word.rpartition(":")
        if colon and f"{key}:{more_key}" in self._declared:
            key, word = f"{key}:{more_key}", last_word
        return self._write_word(self._before_value(key), word, mark)

    def _read_key(self) -> Reading[str | None]:
        reader = self._reader
        pieces: list[str] = []
        if (yield from reader.accept(QUOTE)):
            yield from _read_rest_of_quoted(reader, pieces.append)
            return "".join(pieces)
        if (yield from reader.accept('"')):
            yield from read_rest_of_string(reader, pieces.append)
            key = parse_json('"' + unmarked("".join(pieces)))
            return key if isinstance(key, str) else None
        bare, _ = yield from _take_until(reader, (":", "}", *_TAGS))
        return bare.rstrip()

    def _read_value(self, before: str) -> Reading[bool]:
        """An object or an array is only opened. `before` is the JSON that leads up to the value."""
        reader = self._reader
        first = yield from reader.peek()
        if first in _CLOSER_OF:
            if len(self._closers) == MAX_JSON_DEPTH:
                return False
            yield from reader.accept(first)
            self._write(before + first)
            self._closers.append(_CLOSER_OF[first])
            self._separator = ""
            return True
        self._separator = ", "
        if (yield from reader.accept(QUOTE)):
            self._write(before + '"')
            is_closed = yield from _read_rest_of_quoted(reader, self._write_escaped)
            self._write('"' if is_closed else "")
            return is_closed
        if (yield from reader.accept('"')):
            self._write(before + '"')
            yield from read_rest_of_string(reader, lambda text: self._write(unmarked(text)))
            return True
        word, mark = yield from _take_until(reader, (*_AFTER_VALUE, *_OPENERS, *_TAGS))
        return self._write_word(before, word, mark)

    def _write_word(self, before: str, word: str, mark: str) -> bool:
        """A word that is no number, boolean or null is a string that lacks its quotes."""
        word = word.strip()
        if not word or mark not in _AFTER_VALUE:
            return False
        if not _NUMBER.fullmatch(word):
            is_quoted = len(word) > 1 and word[0] == word[-1] == "'"
            word = _JSON_OF_WORD.get(word) or _json_string(word[1:-1] if is_quoted else word)
        self._write(before + word)
        self._separator = ", "
        return True

    def _before_value(self, key: str) -> str:
        return f"{self._separator}{_json_string(key)}: "

    def _write_escaped(self, text: str) -> None:
        self._call.write(_json_string(text)[1:-1])

    def _write(self, arguments: str) -> None:
        self._call.write(arguments)
        self._call.mark_text_as_used()


def _read_rest_of_quoted(reader: TextReader, sink: Sink) -> Reading[bool]:
    """What the quote token has opened, only that token closes: its spelling is text there."""
    is_token = yield from reader.accept(TOKEN_MARK)
    end = QUOTE + TOKEN_MARK if is_token else QUOTE
    is_closed = bool((yield from reader.through((end,), lambda text: sink(unmarked(text)))))
    if not is_token:
        yield from reader.accept(TOKEN_MARK)
    return is_closed


def _take_until(reader: TextReader, marks: tuple[str, ...]) -> Reading[tuple[str, str]]:
    pieces: list[str] = []
    mark = yield from reader.until(marks, pieces.append)
    return "".join(pieces), mark


def _json_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
