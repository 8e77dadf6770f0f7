"""A call while it is being read, and the pieces in which it is streamed."""

import json
import secrets
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NoReturn

from tectum.gateway.output.text_reader import TextReader
from tectum.gateway.output.tools.parameter_types import ParameterTypes
from tectum.gateway.request import ToolCall


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """The next piece of a call's arguments. Only a call's first piece has its id and name."""

    index: int  # Among the calls of its choice.
    arguments: str
    id: str = ""
    name: str = ""


def merged(deltas: Iterable[ToolCallDelta]) -> list[ToolCallDelta]:
    """One delta for each call."""
    runs = (list(run) for _, run in groupby(deltas, key=lambda delta: delta.index))
    return [replace(run[0], arguments="".join(delta.arguments for delta in run)) for run in runs]


class CallInProgress:
    """What a format's reader writes to. Until `begin`, the text may still prove to be no call."""

    def __init__(
        self,
        index: int,
        tools: Mapping[str, ParameterTypes],
        reader: TextReader,
        send: Callable[[ToolCallDelta], None],
    ) -> None:
        self.tools = tools  # Those that may be called, by name.
        self.has_begun = False
        self.source: list[str] = []  # The model's text, as far as the deltas stand for it.
        self.well_formed: ToolCall | None = None  # Set once the arguments have ended as JSON.
        self._index = index
        self._reader = reader
        self._send = send
        self._id = f"call_{secrets.token_hex(12)}"
        self._name = ""
        self._arguments: list[str] = []
        reader.start_recording()

    def begin(self, name: str) -> None:
        self.has_begun = True
        self._name = name
        self._send(ToolCallDelta(self._index, "", self._id, name))

    def write(self, arguments: str) -> None:
        if arguments:
            self._arguments.append(arguments)
            self._send(ToolCallDelta(self._index, arguments))

    def mark_text_as_used(self) -> None:
        """If the call goes wrong later, only what is read after this is given back as text."""
        self.source.append(self._reader.stop_recording())
        self._reader.start_recording()

    def end_arguments(self) -> None:
        self.mark_text_as_used()
        arguments = "".join(self._arguments)
        if isinstance(parse_json(arguments), dict):
            self.well_formed = ToolCall(self._id, self._name, arguments)


def _refuse_constant(constant: str) -> NoReturn:
    """Python's parser would accept NaN and Infinity, which are not JSON."""
    raise ValueError(constant)


_JSON = json.JSONDecoder(parse_constant=_refuse_constant)
NOT_JSON = object()


def parse_json(text: str) -> Any:
    """The value, or `NOT_JSON`."""
    try:
        return _JSON.decode(text)
    except (ValueError, RecursionError):
        return NOT_JSON
