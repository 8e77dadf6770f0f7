"""Reads a call in Qwen's XML, and writes its arguments as JSON.

    <function=weather>
    <parameter=city>
    Oslo
    </parameter>
    </function>

It only looks like XML: nothing in a value is escaped. So a value ends at a closing tag only if the
call's next tag follows that, and any other text that looks like a tag is part of the value.
"""

import json

from tectum.gateway.output.text_reader import Reading, TextReader
from tectum.gateway.output.tools.calls import CallInProgress
from tectum.gateway.output.tools.xml_values import ValueWriter

FUNCTION_START = "<function="
FUNCTION_END = "</function>"
PARAMETER_START = "<parameter="
PARAMETER_END = "</parameter>"
CALL_END = "</tool_call>"
AFTER_PARAMETER = (PARAMETER_START, FUNCTION_END, CALL_END)
# It ends the last value even if the model has forgotten to close that.
FUNCTION_AND_CALL_END = f"{FUNCTION_END}\n{CALL_END}"


def read_xml_call(reader: TextReader, call: CallInProgress) -> Reading[bool]:
    """Returns whether the function ended in order."""
    yield from reader.skip()
    name = yield from _read_tag(reader, FUNCTION_START)
    if name is None or name not in call.tools:
        return False
    call.begin(name)
    call.write("{")
    separator = ""
    while True:
        yield from reader.skip()
        if (yield from reader.accept(FUNCTION_END)) or (yield from reader.comes_next(CALL_END)):
            call.write("}")
            call.end_arguments()
            return True
        call.mark_text_as_used()
        key = yield from _read_tag(reader, PARAMETER_START)
        if key is None:
            # The arguments are left open, so that nobody runs a call that lacks some of them.
            return False
        call.write(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
        yield from _read_value(reader, ValueWriter(call.tools[name].of(key), call.write))
        separator = ", "


def _read_tag(reader: TextReader, start: str) -> Reading[str | None]:
    """The name in a tag such as <function=NAME>."""
    if not (yield from reader.accept(start)):
        return None
    name: list[str] = []
    end = yield from reader.through((">", "\n"), name.append)
    return "".join(name) if end == ">" else None


def _read_value(reader: TextReader, value: ValueWriter) -> Reading[None]:
    yield from reader.accept("\n")
    while mark := (yield from reader.until((PARAMETER_END, FUNCTION_AND_CALL_END), value.add)):
        if value.is_inside_json_string:
            yield from reader.accept(mark)
            value.add(mark)
            continue
        if mark == PARAMETER_END:
            yield from reader.accept(mark)
            blanks = yield from reader.skip()
            if not (yield from _next_tag_follows(reader)):
                value.add(mark + blanks)
                continue
        value.end()
        return
    value.end(is_cut=True)


def _next_tag_follows(reader: TextReader) -> Reading[bool]:
    for tag in AFTER_PARAMETER:
        if (yield from reader.comes_next(tag, may_be_cut=True)):
            return True
    return False
