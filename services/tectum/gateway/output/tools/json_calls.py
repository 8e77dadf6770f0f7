"""Reads a call that is a JSON object with a name and arguments, as Hermes and Llama write it."""

from tectum.gateway.output.text_reader import Reading, Sink, TextReader
from tectum.gateway.output.tools.calls import CallInProgress, parse_json

_ARGUMENTS_KEYS = ("arguments", "parameters")  # Models mix up the two formats' words.
# JSON has no "<" outside its strings, so there it is the end tag of a call that was left unclosed.
_STRUCTURE = ('"', "{", "[", "}", "]", "<")


def read_json_call(reader: TextReader, call: CallInProgress) -> Reading[bool]:
    """Returns whether the object ended in order. The arguments are sent just as they are written.

    They stream if the name has come before them, as it nearly always has.
    """
    yield from reader.skip()
    if not (yield from reader.accept("{")):
        return False
    name = None
    early_arguments = None
    while True:
        key = yield from _read_key(reader)
        if key is None:
            return False
        if key == "name" and name is None:
            name = parse_json((yield from _take_value(reader)))
            if not (isinstance(name, str) and name in call.tools):
                return False
        elif key in _ARGUMENTS_KEYS and early_arguments is None and not call.has_begun:
            if (yield from reader.peek()) != "{":
                return False
            if name is None:
                early_arguments = yield from _take_value(reader)
            else:
                call.begin(name)
                yield from _read_value(reader, call.write)
                call.end_arguments()
        else:
            yield from _take_value(reader)
        yield from reader.skip()
        if not (yield from reader.accept(",")):
            break
    is_closed = yield from reader.accept("}")
    if is_closed and name is not None and not call.has_begun:
        call.begin(name)
        call.write(early_arguments or "{}")
        call.end_arguments()
    return call.has_begun


def _read_key(reader: TextReader) -> Reading[str | None]:
    """Reads up to the member's value."""
    yield from reader.skip()
    if (yield from reader.peek()) != '"':
        return None
    key = parse_json((yield from _take_value(reader)))
    yield from reader.skip()
    if not (isinstance(key, str) and (yield from reader.accept(":"))):
        return None
    yield from reader.skip()
    return key


def _take_value(reader: TextReader) -> Reading[str]:
    pieces: list[str] = []
    yield from _read_value(reader, pieces.append)
    return "".join(pieces)


def _read_value(reader: TextReader, sink: Sink) -> Reading[None]:
    """Finds where a value ends, without checking what it holds."""
    if (yield from reader.peek()) not in ('"', "{", "["):
        yield from reader.until((",", *_STRUCTURE), sink)
        return
    depth = 0
    while (mark := (yield from reader.until(_STRUCTURE, sink))) not in ("", "<"):
        yield from reader.accept(mark)
        sink(mark)
        if mark == '"':
            yield from read_rest_of_string(reader, sink)
        else:
            depth += 1 if mark in "{[" else -1
        if depth == 0:
            return


def read_rest_of_string(reader: TextReader, sink: Sink) -> Reading[None]:
    mark = None
    while mark not in ('"', ""):
        mark = yield from reader.through(('"', '\\"', "\\\\"), sink)
        sink(mark)
