"""Separates calls from text as it streams. What is not a call to an offered tool stays text."""

import json
import secrets
from collections.abc import Collection
from typing import Any, NoReturn

from tectum.gateway.output.detokenizer import start_of_partial
from tectum.gateway.output.tools.formats import ToolFormat
from tectum.gateway.request import ToolCall

_BETWEEN_CALLS = "; \n\t"  # In a format without tags.


def _refuse_constant(constant: str) -> NoReturn:
    """Python's parser would accept NaN and Infinity, which are not JSON."""
    raise ValueError(constant)


_JSON = json.JSONDecoder(parse_constant=_refuse_constant)


class ToolParser:
    """The result does not depend on how the text was cut into pieces."""

    def __init__(self, format: ToolFormat, tool_names: Collection[str]) -> None:
        self.calls_made = 0
        self._format = format
        self._tool_names = tool_names
        self._held_back = ""
        # In a format without tags, calls can only begin the answer. After other text, all is text.
        self._rest_is_text = False

    def feed(self, text: str, *, last: bool) -> tuple[str, list[ToolCall]]:
        """The text and the calls that are now certain."""
        self._held_back += text
        content = self._take_text()
        calls = []
        while call := self._take_call(last=last):
            calls.append(call)
            self.calls_made += 1
            content += self._take_text()
        # What is left was not a call after all. Only whitespace after a call is dropped.
        if last and (self._held_back.strip() or not self.calls_made):
            content += self._held_back
        return content, calls

    def _take_text(self) -> str:
        """Take all that stands before the place at which a call may begin."""
        held = self._held_back
        start_tag = self._format.start_tag
        if start_tag:
            tag_at = held.find(start_tag)
            if tag_at < 0:
                tag_at = start_of_partial(held, start_tag)
            end = len(held[:tag_at].rstrip())  # Whitespace before a call is dropped with it.
        else:
            rest = self._without_leading_separators()
            if rest and not rest.startswith("{"):
                self._rest_is_text = True
            end = len(held) if self._rest_is_text else 0
        self._held_back = held[end:]
        return held[:end]

    def _take_call(self, *, last: bool) -> ToolCall | None:
        """What turns out not to be a call is held back to the end, and then sent as text."""
        start_tag = self._format.start_tag
        end_tag = self._format.end_tag
        rest = self._without_leading_separators()
        may_be_complete = last or (end_tag or "}") in rest
        if not (rest.startswith(start_tag) and may_be_complete):
            return None
        rest = rest.removeprefix(start_tag).lstrip()
        try:
            parsed, end = _JSON.raw_decode(rest)
        except (ValueError, RecursionError):
            return None
        rest = rest[end:].lstrip() if end_tag else rest[end:]
        ends_inside_tag = last and end_tag.startswith(rest)
        if not (rest.startswith(end_tag) or ends_inside_tag):
            return None
        call = self._as_call(parsed)
        if call:
            self._held_back = rest[len(end_tag) :]
        return call

    def _without_leading_separators(self) -> str:
        if self.calls_made and not self._format.start_tag:
            return self._held_back.lstrip(_BETWEEN_CALLS)
        return self._held_back.lstrip()

    def _as_call(self, parsed: Any) -> ToolCall | None:
        if not (isinstance(parsed, dict) and isinstance(parsed.get("name"), str)):
            return None
        arguments = parsed.get("arguments", parsed.get("parameters", {}))
        if parsed["name"] not in self._tool_names or not isinstance(arguments, dict):
            return None
        # A lone surrogate can be written in JSON but not sent in UTF-8, so it stays escaped.
        text = json.dumps(arguments, ensure_ascii=False).encode(errors="backslashreplace").decode()
        return ToolCall(id=f"call_{secrets.token_hex(12)}", name=parsed["name"], arguments=text)
