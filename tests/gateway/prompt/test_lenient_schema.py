"""With `strict: false`, a keyword that cannot be enforced is left out, and the rest still hold."""

import enum
import json
from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import UUID4, BaseModel, Field, create_model

from tectum.gateway.output.tools.formats import LLAMA
from tectum.gateway.prompt.grammar import build_grammar
from tectum.gateway.prompt.lenient_schema import without_unenforceable
from tectum.gateway.prompt.tokenizer import ChatTokenizer
from tectum.gateway.request import StructuredOutputs, Tool, ToolUse
from tectum.models.loading.checkpoint import Checkpoint
from tectum.protocol.grammar import compile_grammar, grammar_tokenizer
from tectum.runtime.errors import InvalidRequest
from tests.support.texts import llama


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


def of_type(annotation):
    return create_model("Answer", x=(annotation, ...)).model_json_schema()


def of_schema(schema):
    return {"type": "object", "properties": {"x": schema}, "required": ["x"]}


# Each has a schema, a right value of its one property, and a value that is still refused.
CASES = {
    "set": (of_type(set[int]), [1, 2], ["a"]),
    "path": (of_type(Path), "/a", 1),
    "uuid4": (of_type(UUID4), "a", 1),
    "enum keys": (of_type(dict[Colour, int]), {"red": 1}, {"red": "a"}),
    "tagged union": (
        of_type(Annotated[Cat | Dog, Field(discriminator="kind")]),
        {"kind": "dog"},
        {"kind": "cow"},
    ),
    "int64": (of_type(list[Annotated[int, Field(ge=-(2**63), le=9)]]), [-5], [10]),
    "double": (of_schema({"type": "number", "minimum": 0, "maximum": 1.8e307}), 5, -5),
    "step": (of_schema({"type": "number", "multipleOf": 0.07}), 0.14, "a"),
    "look-ahead": (of_schema({"type": "string", "pattern": "^(?!b)", "maxLength": 1}), "a", "aa"),
    "boundary": (of_schema({"anyOf": [{"type": "string", "pattern": r"\ba"}]}), "a", 1),
    "back-reference": (of_schema({"type": "string", "pattern": r"(a)\1"}), "aa", 1),
    "pattern of names": (
        of_schema(
            {"type": "object", "patternProperties": {"^(?!b)": {}}, "additionalProperties": False}
        ),
        {"a": 1},
        1,
    ),
    "count of known names": (
        of_schema(
            {"properties": {"a": {}, "b": {}}, "additionalProperties": False, "minProperties": 2}
        ),
        {"a": 1, "b": 2},
        {"a": 1, "c": 2},
    ),
    "count": (
        of_schema({"type": "object", "properties": {"a": {}}, "minProperties": 2}),
        {"a": 1, "b": 2},
        1,
    ),
}


@pytest.fixture(scope="module")
def allows(tiny_llama):
    tokenizer = ChatTokenizer(Checkpoint(tiny_llama))
    size = tokenizer.backend.get_vocab_size()
    vocabulary = grammar_tokenizer(tokenizer.backend, size, tokenizer.stop_token_ids)

    def allows(text, structure=None, tools=()):
        tool_use = ToolUse(tools, "required" if tools else "auto")
        grammar = build_grammar(structure, tool_use, LLAMA, tokenizer)
        matcher = compile_grammar(grammar, vocabulary, size)
        for token_id in tokenizer.encode_raw(text, add_special_tokens=False):
            if not matcher.allowed_tokens()[token_id]:
                return False
            matcher.accept(token_id)
        return True

    return allows


@pytest.mark.parametrize("name", CASES)
def test_a_lenient_schema_keeps_what_can_be_enforced(allows, name):
    schema, right, wrong = CASES[name]
    structure = StructuredOutputs(json=schema, strict=False)
    tools = (Tool(name="f", parameters=schema, strict=False),)
    for value, expected in [(right, True), (wrong, False)]:
        assert allows(json.dumps({"x": value}), structure) is expected
        assert allows(llama("f", {"x": value}), tools=tools) is expected


@pytest.mark.parametrize("name", CASES)
def test_a_strict_schema_is_refused_with_the_way_out(allows, name):
    with pytest.raises(InvalidRequest, match='with "strict": false'):
        allows("", StructuredOutputs(json=CASES[name][0]))


def test_a_schema_that_is_wrong_is_refused_even_if_it_is_lenient(allows):
    with pytest.raises(InvalidRequest, match=r"does not exist$"):
        allows("", StructuredOutputs(json={"$ref": "#/$defs/missing"}, strict=False))


def test_what_only_looks_unenforceable_is_kept():
    schema = {
        "properties": {
            "pattern": {"const": {"pattern": "(?!a)"}},
            "escaped": {"pattern": r"\(?=\\b[(?!](?<name>a)"},
            "number": {"minimum": -(2**53), "multipleOf": 0.25},
        },
        "patternProperties": {"^a": {}},
        "additionalProperties": False,
    }
    assert without_unenforceable(schema) == schema
