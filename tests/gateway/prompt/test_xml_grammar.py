"""What a model may write in an XML call is parsed to arguments that follow the tool's schema."""

import json
import random

import jsonschema
import numpy as np
import pytest

from tectum.gateway.output.tools.formats import QWEN_XML
from tectum.gateway.output.tools.parameter_types import ToolSchema
from tectum.gateway.output.tools.parser import ToolParser
from tectum.gateway.prompt.grammar import build_grammar
from tectum.gateway.request import Tool, ToolUse
from tectum.runtime.errors import InvalidRequest
from tests.support.grammars import Vocabulary
from tests.support.texts import xml

STRING, NULL = {"type": "string"}, {"type": "null"}
DIGIT = {"type": "integer", "minimum": 1, "maximum": 9}
DEFINITIONS = {
    "Unit": {"enum": ["C", "F"]},
    "Tree": {
        "type": "object",
        "properties": {"left": {"$ref": "#/$defs/Tree"}, "unit": {"$ref": "#/$defs/Unit"}},
        "additionalProperties": False,
    },
}
# A schema, some values as the model may write them, and some as it may not.
VALUES = [
    (
        STRING,
        ["", "a\n\nb\n", "1", "a </parameter> b", "<parameter=x>"],
        ["a</parameter></function>"],
    ),
    ({"type": "string", "minLength": 2, "maxLength": 3}, ["ab", "a\né"], ["a", "abcd"]),
    ({"anyOf": [STRING | {"maxLength": 1}, NULL]}, ["a", None], ["ab"]),
    ({"$ref": "#/$defs/Unit"}, ["C"], ["K", '"C"', None]),
    ({"anyOf": [{"$ref": "#/$defs/Unit"}, NULL]}, ["F", None], ["K"]),
    (DIGIT, [1, 9], [0, 1.5, "one", None]),
    ({"type": ["boolean", "null"]}, [True, "false", None], [1, "yes"]),
    ({"const": True}, [True], [False]),
    ({"type": "array", "items": DIGIT, "maxItems": 2}, [[], [1, 2]], [[1, 2, 3], ["a"]]),
    ({"$ref": "#/$defs/Tree"}, [{"left": {"unit": "C"}}], [{"left": {"unit": "K"}}]),
    ({"type": "string", "pattern": "^[0-9]{2}$"}, ['"12"'], ['"1"', "12"]),
    ({"anyOf": [STRING | {"maxLength": 2}, DIGIT]}, [3, '"0"'], [0]),
    ({}, ["words", 3, [1]], []),
]


@pytest.fixture(scope="module")
def vocabulary(tiny):
    return Vocabulary(tiny("qwen2"))


def grammar_of(vocabulary, parameters, strict=True):
    tool_use = ToolUse((Tool(name="f", parameters=parameters, strict=strict),), "required", "f")
    return build_grammar(None, tool_use, QWEN_XML, vocabulary.tokenizer)


def parsed(parameters, text):
    parser = ToolParser(QWEN_XML, {"f": ToolSchema(parameters).parameter_types()})
    (call,) = parser.feed(text, last=True).calls
    return json.loads(call.arguments)


@pytest.mark.parametrize(("schema", "allowed", "forbidden"), VALUES)
def test_a_value_must_follow_its_schema(vocabulary, schema, allowed, forbidden):
    parameters = {"properties": {"x": schema}, "required": ["x"], "$defs": DEFINITIONS}
    grammar = grammar_of(vocabulary, parameters)
    for value in allowed:
        assert vocabulary.allows(grammar, xml("f", {"x": value})), value
        jsonschema.validate(parsed(parameters, xml("f", {"x": value})), parameters)
    for value in forbidden:
        assert not vocabulary.allows(grammar, xml("f", {"x": value})), value


def test_whatever_the_grammar_allows_is_parsed_to_valid_arguments(vocabulary):
    bounded = [schema for schema, _, _ in VALUES if schema not in (STRING, {})]
    parameters = {
        "properties": {f"p{index}": schema for index, schema in enumerate(bounded)},
        "required": ["p0", "p4"],
        "additionalProperties": False,
        "$defs": DEFINITIONS,
    }
    compiled = vocabulary.matcher(grammar_of(vocabulary, parameters))
    rng = random.Random(0)
    for _ in range(100):
        matcher, ids = compiled.copy(), []
        while (token_id := rng.choice(np.flatnonzero(matcher.allowed_tokens()))) != vocabulary.eos:
            matcher.accept(token_id)
            ids.append(token_id)
        text = vocabulary.tokenizer.backend.decode(ids)
        jsonschema.validate(parsed(parameters, text), parameters)


@pytest.mark.parametrize(
    ("parameters", "allowed", "forbidden"),
    [
        (None, [""], ["a"]),
        ({"properties": {"a": DIGIT, "b": DIGIT}, "required": ["b"]}, ["ab", "b"], ["a", "bc"]),
        ({"required": ["a"]}, ["a"], [""]),
        ({"type": "object"}, ["", "ab"], []),
        ({"additionalProperties": {"const": 2}}, [""], ["a"]),
    ],
)
def test_required_parameters_are_written_and_no_unknown_ones(
    vocabulary, parameters, allowed, forbidden
):
    grammar = grammar_of(vocabulary, parameters)
    for names in [*allowed, *forbidden]:
        assert vocabulary.allows(grammar, xml("f", dict.fromkeys(names, 1))) == (names in allowed)


def test_only_a_strict_tool_is_refused_for_what_ties_its_parameters_together(vocabulary):
    parameters = {"anyOf": [{"properties": {name: DIGIT}, "required": [name]} for name in "ab"]}
    with pytest.raises(InvalidRequest, match=r"'f' have anyOf or oneOf .*strict"):
        grammar_of(vocabulary, parameters)
    assert vocabulary.allows(grammar_of(vocabulary, parameters, strict=False), xml("f", {"b": 1}))


def test_a_definition_that_many_parameters_use_cannot_swell_the_grammar(vocabulary):
    properties = {f"p{index}": {"$ref": "#/$defs/Big"} for index in range(10_000)}
    parameters = {"properties": properties, "$defs": {"Big": {"enum": list(range(10_000))}}}
    with pytest.raises(InvalidRequest, match=r"come to 1\d{6} characters, over the limit"):
        grammar_of(vocabulary, parameters)
