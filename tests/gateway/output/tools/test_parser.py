"""Tool calls are read from streamed text, in each format, alike however it is cut."""

import json
import pickle
import random
from dataclasses import dataclass

import pytest

from tectum.gateway.output.detokenizer import TOKEN_MARK
from tectum.gateway.output.text_reader import TextReader
from tectum.gateway.output.tools.calls import merged
from tectum.gateway.output.tools.formats import GEMMA4, LLAMA, QWEN, QWEN_XML
from tectum.gateway.output.tools.parameter_types import ToolSchema
from tectum.gateway.output.tools.parser import ToolParser
from tectum.gateway.request import MAX_JSON_DEPTH
from tests.support.texts import NOW, OSLO, WEATHER_SCHEMA, every_cutting, gemma, llama, qwen, xml

FORMATS = [(QWEN, qwen), (LLAMA, llama), (QWEN_XML, xml), (GEMMA4, gemma)]
each_format = pytest.mark.parametrize(("format", "write"), FORMATS)
STRING, NULL, INTEGER = {"type": "string"}, {"type": "null"}, {"type": "integer"}


@dataclass
class Read:
    text: str
    streamed: list  # The name and the joined arguments of each call.
    well_formed: list  # The name and the parsed arguments of each call that is.


def new_parser(format, schema=WEATHER_SCHEMA, **options):
    tools = {"weather": ToolSchema(schema), "time": ToolSchema(None)}
    return ToolParser(format, {k: tool.parameter_types() for k, tool in tools.items()}, **options)


def read_pieces(format, pieces, **options):
    parser = new_parser(format, **options)
    parsed = [parser.feed(piece, last=n == len(pieces)) for n, piece in enumerate(pieces, start=1)]
    streamed = merged(delta for part in parsed for delta in part.deltas)
    calls = [call for part in parsed for call in part.calls]
    assert [delta.index for delta in streamed] == list(range(len(streamed)))
    assert {(c.id, c.arguments) for c in calls} <= {(d.id, d.arguments) for d in streamed}
    return Read(
        "".join(part.text for part in parsed),
        [(delta.name, delta.arguments) for delta in streamed],
        [(call.name, json.loads(call.arguments)) for call in calls],
    )


def read(format, text, **options):
    whole, *others = (read_pieces(format, pieces, **options) for pieces in every_cutting(text))
    assert others == [whole] * len(others)
    return whole


def hermes(body):
    return f"<tool_call>\n{body}\n</tool_call>"


@pytest.mark.parametrize(
    ("format", "text", "content", "calls"),
    [
        (QWEN, f"Let me see.\n\n{qwen(*OSLO)}\n{qwen(*NOW)}\n", "Let me see.", [OSLO, NOW]),
        (QWEN, f"{qwen(*OSLO)}\nDone.", "\nDone.", [OSLO]),
        (QWEN, qwen(*OSLO).removesuffix("</tool_call>"), "", [OSLO]),
        (QWEN, qwen(*OSLO).removesuffix("_call>"), "", [OSLO]),
        (QWEN, hermes('{"arguments": {"city": "Oslo"}, "name": "weather"}'), "", [OSLO]),
        (QWEN, hermes('{"id":7,"name":"weather","arguments":{"city":"Oslo"},"x":[1]}'), "", [OSLO]),
        (QWEN, hermes('{"name": "weather", "arguments": {"city": "Oslo"}'), "", [OSLO]),
        (QWEN, hermes('{"name": "time"}'), "", [NOW]),
        (QWEN, f"<tool_call> opens one: {qwen(*NOW)}", "<tool_call> opens one:", [NOW]),
        (QWEN, " a < b <tool \n", None, []),
        (QWEN, "So " + qwen("unknown", {}), None, []),
        (QWEN, qwen("weather", "Oslo"), None, []),
        (QWEN, qwen(*OSLO)[:30], None, []),
        (LLAMA, llama(*OSLO), "", [OSLO]),
        (LLAMA, f" {llama(*OSLO)}; {llama(*NOW)}\n", "", [OSLO, NOW]),
        (LLAMA, f"{llama(*NOW)} Done.", " Done.", [NOW]),
        (LLAMA, '{"type": "function", "name": "time", "parameters": {}}', "", [NOW]),
        (LLAMA, f"Write {llama(*OSLO)}", None, []),
        (LLAMA, ' {"name": "Ann", "age": NaN} ', None, []),
        (QWEN_XML, f"Let me see.\n\n{xml(*OSLO)}\n{xml(*NOW)}\n", "Let me see.", [OSLO, NOW]),
        (QWEN_XML, xml(*OSLO).replace("\n", ""), "", [OSLO]),
        (QWEN_XML, xml(*OSLO).replace("</parameter>\n", ""), "", [OSLO]),
        (QWEN_XML, xml(*OSLO).replace("</function>\n", ""), "", [OSLO]),
        (QWEN_XML, xml(*OSLO).removesuffix("\n</tool_call>"), "", [OSLO]),
        (QWEN_XML, xml("weather", {"days": 2}), "", [("weather", {"days": "2"})]),
        (QWEN_XML, xml("time", {"zone": 2}), "", [("time", {"zone": 2})]),
        (QWEN_XML, "So " + xml("unknown", {"a": 1}), None, []),
        (QWEN_XML, "<tool_call>\n<function=wea", None, []),
        (GEMMA4, f"Let me see.\n{gemma(*OSLO)}{gemma(*NOW)}", "Let me see.", [OSLO, NOW]),
        (GEMMA4, f"{gemma(*OSLO)}Done.", "Done.", [OSLO]),
        (GEMMA4, gemma(*OSLO).removesuffix("<tool_call|>"), "", [OSLO]),
        (GEMMA4, f"<|tool_call> opens one: {gemma(*NOW)}", "<|tool_call> opens one:", [NOW]),
        (GEMMA4, "So " + gemma("unknown", {"a": "b"}), None, []),
        (GEMMA4, "<|tool_call>call:time()<tool_call|>", None, []),
        (GEMMA4, "<|tool_call>call:wea", None, []),
    ],
)
def test_calls_are_read_alike_however_the_text_is_cut(format, text, content, calls):
    result = read(format, text)
    assert result.text == (text if content is None else content)
    assert result.well_formed == calls
    assert len(result.streamed) == len(calls)


@each_format
@pytest.mark.parametrize(
    "city",
    [
        *("", "\n", " two\n\n  lines \n", 'a "b" \\ \\" \t 你好', "12", "None", "null", '{"a": 1}'),
        *("</tool_call>", "<parameter=x>", "a\n</parameter>\nb", "</parameter>", "</function>"),
        *("}<tool_call|>", "<|tool_call>call:time{}", "a,b:[{", '<|"'),
    ],
)
def test_a_string_is_kept_as_it_is(format, write, city):
    call = ("weather", {"city": city})
    assert read(format, write(*call)).well_formed == [call]


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        (INTEGER, "-12", -12),
        (INTEGER, " 12 ", 12),
        (INTEGER, "a dozen", "a dozen"),
        (INTEGER, "None", None),
        ({"type": "number"}, "1e-05", 1e-05),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "float"}, "0.5", 0.5),
        ({"type": "boolean"}, "True", True),
        ({"type": "boolean"}, "false", False),
        ({"type": "array"}, '[1, "a\\"]", {"b": null}]', [1, 'a"]', {"b": None}]),
        ({"type": "array"}, '["</parameter></function>"]', ["</parameter></function>"]),
        ({"type": "array"}, "none of them", "none of them"),
        (
            {"type": "object"},
            "{'a': True, 'it\\'s': ['\"', None]}",
            {"a": True, "it's": ['"', None]},
        ),
        ({"properties": {}}, '{\n  "True": 1e3\n}', {"True": 1e3}),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "None at all", "None at all"),
        ({"type": ["string", "null"]}, "True", "True"),
        ({"type": ["string", "null"]}, " null", " null"),
        ({"anyOf": [STRING, NULL]}, "12", "12"),
        ({"anyOf": [STRING, NULL]}, '"a"', '"a"'),
        ({"anyOf": [STRING, INTEGER]}, "12", 12),
        ({"anyOf": [STRING, INTEGER]}, "12 Main Street", "12 Main Street"),
        ({"oneOf": [STRING, INTEGER]}, '"12"', "12"),
        ({"type": "string", "nullable": True}, "null", None),
        ({"type": "string", "format": "date"}, "2024-01-02", "2024-01-02"),
        ({"type": "string", "format": "date"}, '"2024-01-02"', "2024-01-02"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({"enum": ["None", None]}, "None", "None"),
        ({"const": False}, "False", False),
        ({"$ref": "#/$defs/Zip"}, "1234", "1234"),
        ({"allOf": [{"$ref": "#/$defs/Zip"}]}, "1234", "1234"),
        ({"anyOf": [{"$ref": "#/$defs/Zip"}, NULL]}, "None", None),
        ({"$ref": "#/$defs/Circle"}, "1", 1),
        ({"$ref": "#/$defs/Either/anyOf/0"}, "1", "1"),
        ({"$ref": "#/nowhere/0"}, "[1]", [1]),
        ({"type": [[]], "enum": 3, "anyOf": "x"}, "True", True),
        (True, "some words", "some words"),
    ],
)
def test_an_xml_value_takes_its_type_from_the_schema(schema, written, value):
    definitions = {"Zip": STRING, "Circle": {"anyOf": [{"$ref": "#/$defs/Circle"}] * 2}}
    definitions["Either"] = {"anyOf": [STRING, INTEGER]}
    parameters = {
        "$ref": "#/$defs/Top",
        "$defs": definitions | {"Top": {"properties": {"x": schema}}},
    }
    result = read(QWEN_XML, xml("weather", {"x": written}), schema=parameters)
    assert json.dumps(result.well_formed) == json.dumps([("weather", {"x": value})])


@each_format
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (STRING, "begun and then ended"),
        ({"anyOf": [STRING, NULL]}, "begun and then ended"),
        ({"type": "array"}, [{"a": "begun and then ended"}]),
    ],
)
def test_arguments_are_sent_before_they_end(format, write, schema, value):
    begun = write("weather", {"x": value}).partition(" then")[0]
    (delta,) = new_parser(format, {"properties": {"x": schema}}).feed(begun, last=False).deltas
    assert (delta.name, delta.arguments) == ("weather", json.dumps({"x": value}).split(" then")[0])


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("{a:-12,b:0.5,c:1e-05,d:0}", {"a": -12, "b": 0.5, "c": 1e-05, "d": 0}),
        ("{a:[true,false,null,True,None]}", {"a": [True, False, None, True, None]}),
        (
            '{a:{b:[{c:<|"|>1<|"|>},[],{}]},d:[[1],[2]]}',
            {"a": {"b": [{"c": "1"}, [], {}]}, "d": [[1], [2]]},
        ),
        ('{ a : [ 1 , 2 , ] ,\n b : <|"|> c <|"|> , }', {"a": [1, 2], "b": " c "}),
        (
            '{my key:1,$f[é].x,y:2,it"s:3,7:4,:5}',
            {"my key": 1, "$f[é].x,y": 2, 'it"s': 3, "7": 4, "": 5},
        ),
        (
            '{xml:lang:<|"|>no<|"|>,a:b:c:{},dc:year:2020}',
            {"xml:lang": "no", "a:b:c": {}, "dc:year": 2020},
        ),
        ('{<|"|>a:{}<|"|>:1}', {"a:{}": 1}),
        ('{"a\\n": "b\\"}", "c": {"d": ["e"]}}', {"a\n": 'b"}', "c": {"d": ["e"]}}),
        (
            "{a:New York,b:12:30,c:007,d:NaN,e:'x'}",
            {"a": "New York", "b": "12:30", "c": "007", "d": "NaN", "e": "x"},
        ),
    ],
)
def test_gemmas_arguments_become_json(written, arguments):
    text = f"<|tool_call>call:weather{written}<tool_call|>"
    result = read(GEMMA4, text, schema={"properties": {"dc:year": INTEGER}})
    assert (result.text, result.streamed) == (
        "",
        [("weather", json.dumps(arguments, ensure_ascii=False))],
    )


def test_a_string_that_gemmas_quote_token_opens_may_spell_that_token():
    start, quote = f"<|tool_call>{TOKEN_MARK}", f'<|"|>{TOKEN_MARK}'
    text = f'{start}call:weather{{city:{quote}a<|"|>,b:{start}{quote}}}<tool_call|>{quote}'
    result = read(GEMMA4, text)
    assert result.well_formed == [("weather", {"city": 'a<|"|>,b:<|tool_call>'})]
    assert result.text == '<|"|>'


def test_under_a_grammar_only_gemmas_own_token_begins_a_call():
    bound = gemma(*NOW).replace(">", f">{TOKEN_MARK}", 1)
    result = read(GEMMA4, gemma(*OSLO) + bound, needs_start_token=True)
    assert (result.text, result.well_formed) == (gemma(*OSLO), [NOW])


def test_gemmas_nesting_is_bounded_and_the_rest_is_text():
    def nested(depth):
        return f"<|tool_call>call:weather{{a:{'[' * (depth - 1)}{']' * (depth - 1)}}}"

    assert read_pieces(GEMMA4, [nested(MAX_JSON_DEPTH)]).well_formed
    assert not read_pieces(GEMMA4, [nested(MAX_JSON_DEPTH + 1)]).well_formed
    assert read_pieces(GEMMA4, [nested(10**5)], broken_calls_as_text=True).text == nested(10**5)


def test_parameters_that_refer_to_one_enum_share_its_values():
    properties = {f"p{index}": {"$ref": "#/$defs/Big"} for index in range(1000)}
    schema = {"properties": properties, "$defs": {"Big": {"enum": [*map(str, range(1000))]}}}
    types = ToolSchema(schema).parameter_types()
    assert len(pickle.dumps(types)) < 2 * len(json.dumps(schema))


@each_format
def test_a_call_that_is_cut_off_is_never_completed(format, write):
    call = ("weather", {"city": "Oslo", "land": "Norway"})
    text = write(*call)
    for end in range(text.index("Oslo") + 1, text.index("way")):
        result = read_pieces(format, [*text[:end]])
        assert result == read_pieces(format, [text[:end]])
        assert result.streamed[0][1].startswith('{"city": "O')
        assert not result.well_formed
        assert read_pieces(format, [text[:end]], broken_calls_as_text=True).text == text[:end]


@pytest.mark.parametrize(
    ("format", "broken", "arguments", "text"),
    [
        (QWEN, hermes('{"name": "weather", "arguments": {"a": NaN}}'), '{"a": NaN}', ""),
        (QWEN, hermes('{"name": "weather", "arguments": {"a": [1}'), '{"a": [1}\n', ""),
        (QWEN_XML, xml("weather", {"a": "[1"}), '{"a": [1}', ""),
        (QWEN_XML, "<tool_call>\n<function=weather>\nOslo", "{", "Oslo"),
        (GEMMA4, "<|tool_call>call:weather{a:[1}<tool_call|>", '{"a": [1', "}<tool_call|>"),
        (GEMMA4, "<|tool_call>call:weather{a:1<tool_call|>", "{", "a:1<tool_call|>"),
        (GEMMA4, "<|tool_call>call:weather{a:1,b}<tool_call|>", '{"a": 1', ",b}<tool_call|>"),
        (GEMMA4, '<|tool_call>call:weather{a:b<|"|>}', "{", 'a:b<|"|>}'),
        (GEMMA4, "<|tool_call>call:weather{a:[1,,2]}", '{"a": [1', ",,2]}"),
        (GEMMA4, "<|tool_call>call:weather{a:[[][]]}", '{"a": [[]', "[]]}"),
    ],
)
def test_a_malformed_call_spoils_no_later_one(format, broken, arguments, text):
    both = broken + next(write(*NOW) for known, write in FORMATS if known is format)
    schema = {"properties": {"a": {"type": "array"}}}
    streamed = [("weather", arguments), ("time", "{}")]
    assert read(format, both, schema=schema) == Read(text, streamed, [NOW])
    assert read(format, both, schema=schema, broken_calls_as_text=True).text == broken


@each_format
def test_only_the_first_call_is_read_if_one_is_asked_for(format, write):
    result = read(format, f"{write(*OSLO)}\n{write(*NOW)}", parallel=False)
    assert result == Read("", [("weather", '{"city": "Oslo"}')], [OSLO])


@each_format
def test_any_mangled_output_is_read_alike_and_none_of_it_is_lost(format, write):
    rng = random.Random(0)
    schema = {"properties": {"a": {"type": "array"}, "b": {"type": ["string", "number", "null"]}}}
    sound = "\n".join([write("weather", {"a": [True, "x"], "b": None, "c": "y"}), write(*NOW)])
    for _ in range(150):
        text = sound
        for _ in range(rng.randint(1, 3)):
            at, source = rng.randrange(len(text) + 1), rng.randrange(len(sound))
            inserted = sound[source : source + rng.randrange(14)]
            text = text[:at] + inserted + text[at + rng.choice([0, 1, 12]) :]
        for as_text in (False, True):
            options = {"schema": schema, "broken_calls_as_text": as_text}
            result = read_pieces(format, [text], **options)
            assert result == read_pieces(format, [*text], **options), text
        assert result.well_formed or result.text == text


@each_format
@pytest.mark.parametrize("filler", ["x", " ", "\\", "}", "<tool_call>", "</parameter>\n", "1"])
def test_no_text_is_kept_to_be_read_again(format, write, filler, monkeypatch):
    """So the work for a token does not grow with the text before it."""
    lengths = []

    def add(reader, text, *, last, add=TextReader.add):
        add(reader, text, last=last)
        lengths.append(len(reader._text))

    monkeypatch.setattr(TextReader, "add", add)
    read_pieces(format, [*(write("weather", {"city": filler * 200}) + filler * 200)])
    assert max(lengths) <= len("</function>\n</tool_call>")
