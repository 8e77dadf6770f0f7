"""Seeded property tests. EXAMPLES in the environment sets how many inputs each tries."""

import json
import os
import random
from functools import partial

import grpc
import pytest
from google.protobuf.descriptor import FieldDescriptor
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tectum.gateway.api.openai.requests import ChatBody, CompletionBody
from tectum.gateway.request import GenerationOptions
from tectum.v1 import inference_pb2 as api
from tests.support.media import image_part, picture, user, video_part
from tests.support.media_variants import (
    LOSSLESS_IMAGES,
    LOSSLESS_VIDEOS,
    LOSSY_IMAGES,
    LOSSY_VIDEOS,
)
from tests.support.server import together

EXAMPLES = int(os.environ.get("EXAMPLES", "150"))
seeded = settings(
    max_examples=EXAMPLES,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

# No string here is a URL that leads anywhere.
WORDS = [
    "",
    "user",
    "tool",
    "text",
    "auto",
    "required",
    "json_schema",
    "object",
    "<image>",
    "<video>",
    "a+",
    "{}",
    "\0",
    "tiny",
    "data:;base64,AAAA",
    "upload:0",
]
NUMBERS = [
    0,
    1,
    2,
    -1,
    3,
    20,
    49279,
    49280,
    2**31,
    2**64,
    0.5,
    1e-300,
    1e308,
    float("nan"),
    float("inf"),
]
KEYS = [
    "type",
    "text",
    "role",
    "content",
    "function",
    "name",
    "parameters",
    "json",
    "regex",
    "choice",
    "video",
    "fps",
    "num_frames",
    "size",
    "longest_edge",
    "5",
    "$ref",
]
TEXT = st.sampled_from(WORDS) | st.text(st.characters(exclude_characters=":"), max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.sampled_from(NUMBERS) | TEXT,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3)
    ),
    max_leaves=5,
)
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
CALL = {
    "role": "assistant",
    "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}],
}
CHAT = {
    "messages": [user("Hi", image_part(picture(0, (8, 8))), video_part([picture(0)])), CALL],
    "tools": [TOOL],
}
BODIES = {
    "/v1/chat/completions": CHAT | {"max_tokens": 3},
    "/v1/completions": {"prompt": [[1, 2], "Hi"], "max_tokens": 3},
    "/tokenize": CHAT,
    "/detokenize": {"tokens": [1, 2]},
}
FIELDS = sorted(
    {
        *GenerationOptions.model_fields,
        *ChatBody.model_fields,
        *CompletionBody.model_fields,
        "guided_json",
    }
    - {"max_tokens", "max_completion_tokens"}
)


@pytest.fixture(scope="module")
def beside_a_good_request(tiny_server):
    good = partial(tiny_server.chat, user(image_part(picture(1)), "Hello"), max_tokens=2)
    expected, children = good().choices, tiny_server.children()

    def run(call):
        outcome, neighbour = together([call, good])
        assert neighbour.choices == expected
        return outcome

    yield run
    tiny_server.wait_until_nothing_is_held()
    assert tiny_server.children() == children


def places(value):
    """Every container and key inside a JSON value."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@seeded
@given(st.sampled_from([*BODIES]), st.data())
def test_any_body_is_answered_or_refused(tiny_server, beside_a_good_request, path, data):
    body = json.loads(json.dumps(BODIES[path]))
    if data.draw(st.booleans()):
        container, key = data.draw(
            st.sampled_from([p for p in places(body) if p[1] != "max_tokens"])
        )
        container[key] = data.draw(VALUES)
    body |= data.draw(
        st.dictionaries(
            st.sampled_from(FIELDS), st.sampled_from([*NUMBERS, True]) | VALUES, max_size=2
        )
    )
    response = beside_a_good_request(partial(tiny_server.http.post, path, content=json.dumps(body)))
    assert response.status_code in (200, 400, 404), response.text
    assert '"server_error"' not in response.text
    if response.is_error:
        assert response.json()["error"].keys() == {"message", "type", "param", "code"}


def set_some_field(message, data, depth=0):
    field = data.draw(
        st.sampled_from([f for f in message.DESCRIPTOR.fields if f.name != "max_tokens"])
    )
    value = getattr(message, field.name)
    if field.name == "logit_bias":
        value[data.draw(st.sampled_from([5, 2**31]))] = data.draw(st.sampled_from(NUMBERS))
    elif field.message_type and field.message_type.name == "Struct":
        value.update(data.draw(st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=2)))
    elif field.message_type:
        if field.is_repeated:
            value = (
                data.draw(st.sampled_from(list(value)))
                if value and data.draw(st.booleans())
                else value.add()
            )
        for _ in range(data.draw(st.integers(0, 2 if depth < 5 else 0))):
            set_some_field(value, data, depth + 1)
    else:
        scalars = {
            FieldDescriptor.TYPE_STRING: TEXT,
            FieldDescriptor.TYPE_BYTES: st.binary(max_size=12),
            FieldDescriptor.TYPE_BOOL: st.booleans(),
            FieldDescriptor.TYPE_DOUBLE: st.sampled_from(NUMBERS),
        }
        scalar = data.draw(scalars.get(field.type, st.sampled_from([0, 1, 2, 3, 49280, 2**31 - 1])))
        value.append(scalar) if field.is_repeated else setattr(message, field.name, scalar)


@seeded
@given(st.data())
def test_any_protobuf_message_is_answered_or_refused(tiny_server, beside_a_good_request, data):
    pixels = {"pixels": {"width": 1, "height": 1, "rgb": b"abc"}}
    parts = [{"image": pixels}, {"video": {"frames": {"images": [pixels]}}}]
    prompts = [
        {"messages": [{"role": "user", "parts": parts}]},
        {"prompt": "<image><video>", "media": parts},
    ]
    request = api.GenerateRequest(sampling={"max_tokens": 3}, **data.draw(st.sampled_from(prompts)))
    for _ in range(data.draw(st.integers(1, 3))):
        set_some_field(data.draw(st.sampled_from([request, request.sampling])), data)
    wire = request.SerializeToString() + data.draw(st.just(b"") | st.binary(max_size=4))

    def call():
        responses = tiny_server.channel.unary_stream("/tectum.v1.InferenceService/Generate")(wire)
        try:
            return list(responses) and "OK", ""
        except grpc.RpcError as error:
            return error.code().name, error.details()

    code, details = beside_a_good_request(call)
    assert code in ("OK", "INVALID_ARGUMENT", "NOT_FOUND"), details


@pytest.mark.parametrize(
    ("as_part", "files"),
    [
        (image_part, [data for data, _ in LOSSLESS_IMAGES.values()] + [*LOSSY_IMAGES.values()]),
        (video_part, [*LOSSLESS_VIDEOS.values(), *LOSSY_VIDEOS.values()]),
    ],
    ids=["images", "videos"],
)
def test_any_damaged_file_is_answered_or_refused(
    tiny_server, beside_a_good_request, as_part, files
):
    statuses = set()
    for seed in range(EXAMPLES):
        rng = random.Random(seed)
        data = bytearray(rng.choice(files))
        for _ in range(rng.randint(1, 4)):
            # Headers and indexes are at the two ends.
            start = rng.choice(
                [rng.randrange(600), -rng.randint(1, 900), rng.randrange(2**30)]
            ) % len(data)
            patch = rng.choice([rng.randbytes(4), b"\xff" * 4, bytes(4), bytes([data[start] ^ 1])])
            data[start : start + rng.choice([len(patch)] * 8 + [0, len(data)])] = patch
        response = beside_a_good_request(
            partial(tiny_server.post, user(as_part(bytes(data))), max_tokens=1)
        )
        assert response.status_code == 200 or "media item 1" in response.text, (seed, response.text)
        statuses.add(response.status_code)
    assert statuses == {200, 400}
