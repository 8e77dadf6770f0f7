"""Lets a parser of streamed text be written as if all of the text were there.

A parser is a generator that calls the reader with `yield from`. The reader yields when it cannot
answer without more text, and the parser's owner resumes it after adding some. So no result depends
on where the text was cut, and nothing but the start of a possible tag is ever read twice.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]

WHITESPACE = " \t\r\n"


class TextReader:
    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._has_all_text = False
        self._recorded: list[str] | None = None

    def add(self, text: str, *, last: bool) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0
        self._has_all_text = last

    def peek(self) -> Reading[str]:
        """The next character, or an empty string at the end."""
        while self._position == len(self._text) and not self._has_all_text:
            yield
        return self._ahead(1)

    def comes_next(self, literal: str, *, may_be_cut: bool = False) -> Reading[bool]:
        """With `may_be_cut`, it also counts if the text ends before or inside it."""
        while (ahead := self._ahead(len(literal))) != literal:
            if not literal.startswith(ahead):
                return False
            if self._has_all_text:
                return may_be_cut
            yield
        return True

    def accept(self, literal: str, *, may_be_cut: bool = False) -> Reading[bool]:
        """Read past the literal, if it comes next."""
        found = yield from self.comes_next(literal, may_be_cut=may_be_cut)
        if found:
            self._read_to(self._position + len(literal))
        return found

    def skip(self, characters: str = WHITESPACE) -> Reading[str]:
        """Read a run of these characters, and return it."""
        skipped = []
        while (character := (yield from self.peek())) and character in characters:
            skipped.append(self._read_to(self._position + 1))
        return "".join(skipped)

    def until(self, marks: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Give the sink all that precedes the first mark, and leave that mark unread.

        Returns the mark, or an empty string if the text ends without one.
        """
        while not (match := _pattern(marks).search(self._text, self._position)):
            if self._has_all_text:
                sink(self._read_to(len(self._text)))
                return ""
            unread = self._text[self._position :]
            safe = min((start_of_partial(unread, mark) for mark in marks), default=len(unread))
            sink(self._read_to(self._position + safe))
            yield
        sink(self._read_to(match.start()))
        return match[0]

    def through(self, marks: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Like `until`, but it reads past the mark too."""
        mark = yield from self.until(marks, sink)
        self._read_to(self._position + len(mark))
        return mark

    def rest(self, sink: Sink) -> Reading[None]:
        yield from self.until((), sink)

    def start_recording(self) -> None:
        self._recorded = []

    def stop_recording(self) -> str:
        """All that was read since `start_recording`."""
        recorded = "".join(self._recorded or ())
        self._recorded = None
        return recorded

    def _ahead(self, length: int) -> str:
        return self._text[self._position : self._position + length]

    def _read_to(self, end: int) -> str:
        text = self._text[self._position : end]
        self._position += len(text)
        if self._recorded is not None:
            self._recorded.append(text)
        return text


class TrailingBlanks:
    """Passes text on, but holds back the blanks at its end, which a tag may turn out to follow."""

    def __init__(self, blanks: str, sink: Sink) -> None:
        self._blanks = blanks
        self._sink = sink
        self._held_back: list[str] = []

    def add(self, text: str) -> None:
        if body := text.rstrip(self._blanks):
            self.flush()
            self._sink(body)
        self._held_back.append(text[len(body) :])

    def flush(self) -> None:
        self._sink(take_joined(self._held_back))

    def drop(self) -> None:
        self._held_back.clear()


def take_joined(pieces: list[str]) -> str:
    """Empties the list."""
    text = "".join(pieces)
    pieces.clear()
    return text


def start_of_partial(text: str, mark: str) -> int:
    """Where the text's longest suffix that is a proper prefix of `mark` begins, or else its end."""
    starts = range(max(0, len(text) - len(mark) + 1), len(text))
    return next((start for start in starts if mark.startswith(text[start:])), len(text))


@cache
def _pattern(marks: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(mark) for mark in marks) or "(?!)")
