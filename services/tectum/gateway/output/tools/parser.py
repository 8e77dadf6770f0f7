"""Separates calls from text as it streams. What is not a call to an offered tool stays text."""

import json
import secrets
from collections.abc import Collection
from typing import Any, NoReturn

from tectum.gateway.output.detokenizer import start_of_partial
from tectum.gateway.output.tools.formats import ToolFormat
from tectum.gateway.request import ToolCall


def _not_json(constant: str) -> NoReturn:
    raise ValueError(constant)


_JSON = json.JSONDecoder(parse_constant=_not_json)


class ToolParser:
    """The result does not depend on how the text was cut into pieces."""

    def __init__(self, format: ToolFormat, names: Collection[str]) -> None:
        self.calls_made = 0
        self._format = format
        self._names = names
        self._held = ""
        self._only_text = False  # Without tags, calls can only begin the answer.

    def feed(self, text: str, *, last: bool) -> tuple[str, list[ToolCall]]:
        """The text and the calls that are now certain."""
        self._held += text
        content, calls = "", []
        while True:
            content += self._take_text()
            if not (call := self._take_call(last)):
                break
            calls.append(call)
            self.calls_made += 1
        if last and (self._held.strip() or not self.calls_made):
            content += self._held
        return content, calls

    def _take_text(self) -> str:
        held, opening = self._held, self._format.opening
        if opening:
            end = held.find(opening)
            end = len(held[: start_of_partial(held, opening) if end < 0 else end].rstrip())
        else:
            self._only_text |= held.lstrip("; \n\t" if self.calls_made else None)[:1] not in (
                "",
                "{",
            )
            end = len(held) if self._only_text else 0
        self._held = held[end:]
        return held[:end]

    def _take_call(self, last: bool) -> ToolCall | None:
        """What turns out not to be a call is held to the end, and then sent as text."""
        opening, closing = self._format.opening, self._format.closing
        rest = self._held.lstrip("; \n\t" if self.calls_made and not opening else None)
        if not (rest.startswith(opening) and (last or (closing or "}") in rest)):
            return None
        try:
            call, end = _JSON.raw_decode(rest := rest[len(opening) :].lstrip())
        except (ValueError, RecursionError):
            return None
        rest = rest[end:].lstrip() if closing else rest[end:]
        if not (rest.startswith(closing) or (last and closing.startswith(rest))):
            return None
        if made := self._as_call(call):
            self._held = rest[len(closing) :]
        return made

    def _as_call(self, call: Any) -> ToolCall | None:
        if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
            return None
        arguments = call.get("arguments", call.get("parameters", {}))
        if call["name"] not in self._names or not isinstance(arguments, dict):
            return None
        # A lone surrogate can be spelled in JSON but not sent in UTF-8, so it stays escaped.
        text = json.dumps(arguments, ensure_ascii=False).encode(errors="backslashreplace").decode()
        return ToolCall(f"call_{secrets.token_hex(12)}", call["name"], text)
