"""Schemas and tools on the default model, through the openai client."""

import json
import random
import re
from functools import partial
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from tectum.runtime.settings import DEFAULT_MODEL
from tests.support.media import user
from tests.support.server import together


@pytest.fixture(scope="module")
def chat(server):
    return openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="unused", max_retries=0
    ).chat.completions


def bounded_schema(rng, depth=0):
    low = rng.randint(-50, 50)
    leaves = [
        {"type": "boolean"},
        {"type": "integer", "minimum": low, "maximum": low + rng.randint(0, 900)},
        {"type": "number", "minimum": 0, "maximum": 9, "multipleOf": 0.25},
        {"type": "string", "minLength": 1, "maxLength": rng.randint(1, 12)},
        {"type": "string", "pattern": "^[A-F]{2}-[0-9]{1,3}$"},
        {"type": "string", "format": "date"},
        {"enum": ['say "hi"', "naïve 你好", 3, None]},
    ]
    kind = rng.choice(["leaf", "leaf", "array", "object", "union"] if depth else ["object"])
    if kind == "leaf" or depth == 2:
        return rng.choice(leaves)
    if kind == "array":
        return {
            "type": "array",
            "items": bounded_schema(rng, 2),
            "minItems": rng.randint(0, 1),
            "maxItems": 3,
        }
    if kind == "union":
        return {"anyOf": [{"type": "null"}, bounded_schema(rng, 2)]}
    names = rng.sample(["name", "size", "ok", "when", "größe"], rng.randint(1, 3))
    properties = {name: bounded_schema(rng, depth + 1) for name in names}
    return {
        "type": "object",
        "properties": properties,
        "required": names[:2],
        "additionalProperties": False,
    }


def test_200_sampled_answers_under_varied_schemas_all_finish_and_validate(chat):
    def check(seed):
        schema = bounded_schema(random.Random(seed))
        format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        answer = chat.create(
            model=DEFAULT_MODEL,
            messages=[user("Describe a cat.")],
            response_format=format,
            seed=seed,
            n=2,
            temperature=1,
        )
        for choice in answer.choices:
            assert choice.finish_reason == "stop"
            jsonschema.validate(json.loads(choice.message.content), schema)

    together([partial(check, seed) for seed in range(100)])


@pytest.mark.parametrize(
    ("structure", "pattern"),
    [
        ({"guided_regex": r"^\d{3}/[a-c]\n?$"}, r"\d{3}/[a-c]\n?"),
        ({"structured_outputs": {"choice": ['a "b"', "ü\\"]}}, r'a "b"|ü\\'),
        ({"response_format": {"type": "json_object"}, "max_tokens": 3}, r'\{("|\}).*'),
        ({"guided_choice": ["x"], "min_tokens": 5, "ignore_eos": True}, "x"),
    ],
)
def test_other_kinds_of_structure_are_followed(server, structure, pattern):
    answer = server.chat(user("Hello"), **{"temperature": 1, "n": 4, "max_tokens": 20} | structure)
    assert all(
        re.fullmatch(pattern, choice["message"]["content"], re.S) for choice in answer.choices
    )


def test_whitespace_is_bounded_even_for_a_model_that_wants_nothing_else(server):
    blanks = server.http.post("/tokenize", json={"prompt": "\n"}).json()["tokens"]
    blanks += server.http.post("/tokenize", json={"prompt": " "}).json()["tokens"]
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    answer = server.chat(
        user("Hello"), guided_json=schema, logit_bias=dict.fromkeys(blanks, 100), max_tokens=30
    )
    assert re.fullmatch(r"\[(true|false), (true|false)\]", answer.text)


class City(pydantic.BaseModel):
    name: Literal["Paris", "Oslo"]
    is_capital: bool


def test_parse_returns_a_pydantic_model(chat):
    answer = chat.parse(
        model=DEFAULT_MODEL,
        messages=[user("What is the capital of France?")],
        response_format=City,
        temperature=0,
    )
    assert answer.choices[0].message.parsed.name == "Paris"


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "City"}}])
def test_a_tool_is_called_streamed_or_not_and_its_result_is_read(server, chat, choice):
    question = user("Look up Paris.")
    request = {
        "model": DEFAULT_MODEL,
        "tools": [openai.pydantic_function_tool(City)],
        "temperature": 0,
    }
    forced = request | {"messages": [question], "tool_choice": choice, "parallel_tool_calls": False}
    (whole,) = chat.parse(**forced).choices
    with chat.stream(**forced) as stream:
        (streamed,) = stream.get_final_completion().choices
    for answer in (whole, streamed):
        (call,) = answer.message.tool_calls
        assert (answer.finish_reason, answer.message.content or None) == ("tool_calls", None)
        assert (
            call.function.parsed_arguments == whole.message.tool_calls[0].function.parsed_arguments
        )
        assert isinstance(call.function.parsed_arguments, City)

    result = {"role": "tool", "tool_call_id": call.id, "content": "It has 2,100,000 people."}
    follow_up = chat.create(
        **request,
        messages=[question, whole.message, result],
        max_tokens=4,
        extra_body={"return_token_ids": True},
    )
    prompt = server.http.post("/detokenize", json={"tokens": follow_up.choices[0].prompt_token_ids})
    assert all(
        part in prompt.json()["prompt"] for part in (call.function.arguments, result["content"])
    )
