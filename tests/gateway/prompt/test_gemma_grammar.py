"""What Gemma 4 may write in a call is parsed to arguments that follow the tool's schema."""

import json
import random

import jsonschema
import numpy as np
import pytest

from tectum.gateway.output.detokenizer import Detokenizer, TokenBytes
from tectum.gateway.output.tools.formats import GEMMA4
from tectum.gateway.output.tools.parameter_types import ToolSchema
from tectum.gateway.output.tools.parser import ToolParser
from tectum.gateway.prompt.grammar import build_grammar
from tectum.gateway.request import Tool, ToolUse
from tectum.runtime.errors import InvalidRequest
from tests.support import tiny_tokenizers
from tests.support.grammars import Vocabulary
from tests.support.texts import gemma

TEXT, NOTHING = {"type": "string"}, {"type": "null"}
SMALL = {"type": "integer", "minimum": 1, "maximum": 12}
SHORT = TEXT | {"minLength": 2, "maxLength": 3}
NODE = {"$ref": "#/$defs/Node"}
DEFINITIONS = {"Node": {"type": "object", "properties": {"next": NODE, "size": SMALL}}}


def closed(required="", **properties):
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return schema | {"required": required.split()}


class Written(str):
    """A value as the model writes it, where that is not as the template would."""


# A schema, some values that the model may write, and some that it may not.
CASES = [
    (TEXT, ["", ' a\n\n"b" \\ 你好}', "<tool_call"], [1, None, Written("a")]),
    (SHORT, ["ab", "a\né"], ["a", "abcd"]),
    (TEXT | {"maxLength": 0}, [""], ["a"]),
    ({"enum": ["C", "Cel", "", 1, 12, 1.5, None]}, ["C", "Cel", "", 1, 12, 1.5, None], ["Ce", 2]),
    ({"type": "string", "enum": ["a", 1]}, ["a"], [1]),
    ({"const": True}, [True], [False]),
    (SMALL, [1, 12], [0, 13, 1.5, "1"]),
    ({"type": "number", "exclusiveMinimum": 0, "maximum": 1}, [0.25, 1], [0, 2]),
    ({"type": ["boolean", "null"]}, [True, None], [1]),
    ({"anyOf": [SHORT, SMALL, {"const": 100}, NOTHING]}, ["12", 10, 100, None], ["1", 20]),
    ({"type": "array", "items": SHORT, "maxItems": 2}, [[], ["ab", "cd"]], [["ab"] * 3, [1]]),
    ({"type": "array", "items": SMALL, "minItems": 2, "maxItems": 2}, [[1, 2]], [[1], []]),
    ({"type": "array", "items": closed("a", a=SMALL), "maxItems": 1}, [[{"a": 1}]], [[{}]]),
    (NODE, [{}, {"size": 1, "next": {"next": {}}}], [{"next": {"size": 0}}]),
    ({"allOf": [NODE], "description": "?"}, [{"size": 1}], [1]),
    (
        closed("b ab", a=SMALL, ab=SMALL, b=SMALL, never=False),
        [{"ab": 1, "b": 1}, {"b": 1, "a": 1, "ab": 1}],
        [{"b": 1}, {"ab": 1, "b": 1, "never": 1}, Written("{ab:1,b:1,b:1}")],
    ),
    (
        closed(**dict.fromkeys(["my key", "a[é],b", "x:y", ' "'], SMALL)),
        [{"my key": 1, "a[é],b": 2}, Written('{<|"|>x:y<|"|>:1,<|"|> "<|"|>:2}')],
        [{"x:y": 1}],
    ),
    ({"type": "object", "additionalProperties": SMALL}, [{}, {"a": 1, "b c": 2}], [{"a": 0}]),
    ({}, ["words", 3, [1, {"a": [None]}]], [Written("words")]),
    # These are left to llguidance, and so are JSON.
    (TEXT | {"pattern": "^[0-9]{2}$"}, [Written('"12"')], [Written('"1"'), "12"]),
    ({"anyOf": [TEXT | {"format": "date"}, NOTHING]}, [Written('"2024-01-02"'), None], ["a"]),
    ({"allOf": [SMALL, {"multipleOf": 5}]}, [5], [6, 15]),
    ({"oneOf": [SHORT, SMALL]}, [Written('"ab"'), 1], [0]),
    ({"const": {"a": ["b"]}}, [Written('{"a": ["b"]}')], [{}]),
    (closed(a=NODE) | {"minProperties": 1}, [Written('{"a": {"size": 1}}')], [{}]),
]


@pytest.fixture(scope="module")
def vocabulary(tiny):
    return Vocabulary(tiny("gemma4"))


def grammar_for(vocabulary, parameters, strict=True, **use):
    tools = (Tool(name="f", parameters=parameters, strict=strict), Tool(name="f2"))
    tool_use = ToolUse(tools, **{"choice": "required"} | use)
    return build_grammar(None, tool_use, GEMMA4, vocabulary.tokenizer)


def call_with(value):
    if isinstance(value, Written):
        return f"<|tool_call>call:f{{x:{value}}}<tool_call|>"
    return gemma("f", {"x": value})


def arguments_in(vocabulary, parameters, ids):
    detokenizer = Detokenizer(TokenBytes(vocabulary.tokenizer.backend), tags=GEMMA4.special_tokens)
    parser = ToolParser(GEMMA4, {"f": ToolSchema(parameters).parameter_types()})
    parsed = parser.feed("".join(map(detokenizer.add, ids)), last=True)
    assert not parsed.text
    (call,) = parsed.calls
    return json.loads(call.arguments)


@pytest.mark.parametrize(("schema", "allowed", "forbidden"), CASES)
def test_the_grammar_allows_the_values_of_a_schema(vocabulary, schema, allowed, forbidden):
    parameters = closed("x", x=schema) | {"$defs": DEFINITIONS}
    grammar = grammar_for(vocabulary, parameters)
    for value in allowed:
        assert vocabulary.allows(grammar, call_with(value)), value
        arguments = arguments_in(vocabulary, parameters, vocabulary.ids(call_with(value)))
        jsonschema.validate(arguments, parameters)
        assert isinstance(value, Written) or arguments == {"x": value}
    assert [value for value in forbidden if vocabulary.allows(grammar, call_with(value))] == []


@pytest.mark.parametrize("walks", [60, pytest.param(3000, marks=pytest.mark.slow)])
def test_any_walk_through_the_grammar_ends_in_valid_arguments(vocabulary, walks):
    properties = {f"p{index}": schema for index, (schema, _, _) in enumerate(CASES)}
    parameters = closed("p0 p9", **properties) | {"$defs": DEFINITIONS}
    validator = jsonschema.Draft202012Validator(parameters)
    compiled = vocabulary.matcher(grammar_for(vocabulary, parameters, named="f"))
    # Texts that no limit ends would otherwise go on for hundreds of tokens.
    weights = np.ones(len(compiled.allowed_tokens()))
    weights[[vocabulary.ids(text)[0] for text in ('<|"|>', ":", ",", '"')]] = 40
    weights[[vocabulary.ids(text)[0] for text in "}]"]] = 15
    for seed in range(walks):
        rng, matcher, ids = random.Random(seed), compiled.copy(), []
        while True:
            allowed = np.flatnonzero(matcher.allowed_tokens())
            (token_id,) = rng.choices(allowed.tolist(), weights[allowed])
            if token_id in vocabulary.tokenizer.stop_token_ids:
                break
            matcher.accept(token_id)
            ids.append(token_id)
        assert validator.is_valid(arguments_in(vocabulary, parameters, ids)), f"seed {seed}"


@pytest.mark.parametrize(
    ("use", "allowed", "forbidden"),
    [
        ({}, ["A", "B", "BAA"], ["", "TA", "AT"]),
        ({"parallel": False}, ["A"], ["AB"]),
        ({"named": "f2"}, ["B"], ["A", "BB"]),
        ({"choice": "auto"}, ["", "T", "TAB"], ["TW"]),
    ],
)
def test_the_choice_of_tools_is_enforced(vocabulary, use, allowed, forbidden):
    texts = {"A": call_with(1), "B": gemma("f2", {}), "T": "Let me\n\nsee.", "W": call_with(0)}
    grammar = grammar_for(vocabulary, closed("x", x=SMALL), **use)
    for letters in [*allowed, *forbidden]:
        text = "".join(texts[letter] for letter in letters)
        assert vocabulary.allows(grammar, text) == (letters in allowed), letters


def test_the_model_may_end_its_calls_by_asking_for_the_results(vocabulary):
    matcher = vocabulary.matcher(grammar_for(vocabulary, None))
    for token_id in vocabulary.ids(gemma("f", {})):
        matcher.accept(token_id)
    expected = vocabulary.ids("<eos><turn|><|tool_response><|tool_call>")
    assert set(np.flatnonzero(matcher.allowed_tokens())) == set(expected)


def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(vocabulary):
    parameters = closed("x", x={"type": "array", "items": TEXT, "uniqueItems": True})
    with pytest.raises(InvalidRequest, match=r"uniqueItems.*strict"):
        vocabulary.matcher(grammar_for(vocabulary, parameters))
    assert vocabulary.allows(grammar_for(vocabulary, parameters, False), call_with(["a", "a"]))


def test_openapis_nullable_allows_null(vocabulary):
    grammar = grammar_for(vocabulary, closed("x", x=SHORT | {"nullable": True}))
    assert [vocabulary.allows(grammar, call_with(v)) for v in (None, "ab", 1)] == [1, 1, 0]


@pytest.mark.parametrize("count", [64, 65])
def test_an_object_with_too_many_members_for_any_order_is_json(vocabulary, count):
    names = [f"p{index}" for index in range(count)]
    grammar = grammar_for(vocabulary, closed(" ".join(names), **dict.fromkeys(names, NOTHING)))
    arguments = dict.fromkeys(names)
    assert vocabulary.allows(grammar, gemma("f", arguments)) == (count == 64)
    as_json = f"<|tool_call>call:f{json.dumps(arguments)}<tool_call|>"
    assert vocabulary.allows(grammar, as_json) == (count == 65)


def test_the_grammar_grows_with_the_schema_and_no_faster(vocabulary):
    definitions = {
        f"d{level}": closed(**{key: {"$ref": f"#/$defs/d{level + 1}"} for key in "ab"})
        for level in range(40)
    }
    parameters = closed(x={"$ref": "#/$defs/d0"}) | {"$defs": definitions | {"d40": SMALL}}
    assert len(grammar_for(vocabulary, parameters)) < 5 * len(json.dumps(parameters))
    with pytest.raises(InvalidRequest, match="characters, over the limit"):
        grammar_for(vocabulary, closed(x={"enum": [str(number) for number in range(10**5)]}))


def test_a_vocabulary_without_the_quote_token_writes_json(tmp_path):
    tiny_tokenizers.qwen(tmp_path)
    vocabulary = Vocabulary(tmp_path)
    grammar = grammar_for(vocabulary, closed("x", x=TEXT))
    assert vocabulary.allows(grammar, '<|tool_call>call:f{"x": "a"}<tool_call|>')
