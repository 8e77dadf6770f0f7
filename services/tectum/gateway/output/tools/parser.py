"""Separates calls from text as it streams. What is not a call to an offered tool stays text.

A call begins once its name is known. What has been streamed of it cannot be taken back, so a call
that then breaks off, or turns out malformed, remains a call, with arguments that are not JSON.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tectum.gateway.output.detokenizer import TOKEN_MARK, unmarked
from tectum.gateway.output.text_reader import (
    WHITESPACE,
    Reading,
    TextReader,
    TrailingBlanks,
    take_joined,
)
from tectum.gateway.output.tools.calls import CallInProgress, ToolCallDelta, merged
from tectum.gateway.output.tools.formats import ToolFormat
from tectum.gateway.output.tools.parameter_types import ParameterTypes
from tectum.gateway.request import ToolCall

_BETWEEN_CALLS = ";" + WHITESPACE  # In a format without tags.


@dataclass(frozen=True, slots=True)
class ParsedText:
    text: str
    deltas: Sequence[ToolCallDelta] = ()
    calls: Sequence[ToolCall] = ()  # The well-formed calls that have just ended.


class ToolParser:
    """The result does not depend on how the text was cut into pieces."""

    def __init__(
        self,
        format: ToolFormat,
        tools: Mapping[str, ParameterTypes],
        *,
        parallel: bool = True,
        broken_calls_as_text: bool = False,
        needs_start_token: bool = False,
    ) -> None:
        """A grammar binds only a call that begins with the start tag's own token. So under one,
        `needs_start_token` keeps other tokens that spell a special start tag from beginning a call.
        """
        self.takes_one_call = not parallel
        self.has_well_formed_call = False
        self.format = format
        self._start_mark = format.start_tag
        if needs_start_token:
            self._start_mark = format.special_tokens.get(format.start_tag, format.start_tag)
        self._tools = tools
        self._broken_calls_as_text = broken_calls_as_text
        self._num_calls = 0
        self._reader = TextReader()
        self._new_text: list[str] = []
        self._new_deltas: list[ToolCallDelta] = []
        self._new_calls: list[ToolCall] = []
        # Whitespace before a call is dropped with it, as is that at the end of an answer with one.
        self._text = TrailingBlanks(WHITESPACE, self._new_text.append)
        self._parsing = self._parse()

    @property
    def has_its_one_call(self) -> bool:
        """If so, it reads no further."""
        return self.takes_one_call and self._num_calls > 0

    def feed(self, text: str, *, last: bool) -> ParsedText:
        """The text and the pieces of calls that are now certain."""
        self._reader.add(text, last=last)
        next(self._parsing, None)
        certain_text = unmarked(take_joined(self._new_text))
        parsed = ParsedText(certain_text, merged(self._new_deltas), self._new_calls)
        self._new_deltas.clear()
        self._new_calls = []
        return parsed

    def _parse(self) -> Reading[None]:
        if self.format.start_tag:
            yield from self._parse_with_tags()
        else:
            yield from self._parse_without_tags()
        if not self.has_well_formed_call:
            self._text.flush()

    def _parse_with_tags(self) -> Reading[None]:
        marks = (self._start_mark,)
        while not self.has_its_one_call and (yield from self._reader.until(marks, self._text.add)):
            yield from self._read_call()

    def _parse_without_tags(self) -> Reading[None]:
        """Calls can only begin the answer. After other text, all is text."""
        reader = self._reader
        separator = yield from reader.skip()
        while (yield from self._read_call(separator)):
            if self.has_its_one_call:
                return
            separator = yield from reader.skip(_BETWEEN_CALLS)
        yield from reader.rest(self._text.add)

    def _read_call(self, separator: str = "") -> Reading[bool]:
        """Returns whether it was one. If not, the separator before it is text too."""
        reader = self._reader
        call = CallInProgress(self._num_calls, self._tools, reader, self._new_deltas.append)
        yield from reader.accept(self.format.start_tag)
        yield from reader.accept(TOKEN_MARK)
        ends_in_order = yield from self.format.read_call(reader, call)
        if ends_in_order and self.format.end_tag:
            yield from reader.skip()
            yield from reader.accept(self.format.end_tag, may_be_cut=True)
        unused = reader.stop_recording()

        if not call.has_begun or (self._broken_calls_as_text and not call.well_formed):
            self._text.add("".join([separator, *call.source, unused]))
        else:
            self._text.drop()
            if not ends_in_order:
                self._text.add(unused)
        if call.well_formed:
            self.has_well_formed_call = True
            self._new_calls.append(call.well_formed)
        self._num_calls += call.has_begun
        return call.has_begun
