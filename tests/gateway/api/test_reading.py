"""Which requests are read in the gateway itself, where they share the GIL with every stream."""

import json

import pytest

from tectum.gateway.api.grpc import reading as grpc_reading
from tectum.gateway.api.http import bodies as http_bodies
from tectum.v1 import inference_pb2 as api

# The number of messages, and of parts in each. All are under 64 KiB.
SHAPES = [(1, 1, True), (100, 2, True), (1000, 1, False), (1, 5000, False)]


@pytest.mark.parametrize(("messages", "parts", "is_short"), SHAPES)
def test_many_tiny_messages_or_parts_go_to_a_worker(messages, parts, is_short):
    body = json.dumps({"messages": [{"role": "user", "content": ["a"] * parts}] * messages})
    assert len(body) < http_bodies.SHORT_TEXT_BYTES
    assert http_bodies.is_short(bytearray(body.encode())) == is_short
    message = api.Message(role="user", parts=[api.Part(text="a")] * parts)
    generate = api.GenerateRequest(messages=[message] * messages)
    for request in (generate, api.TokenizeRequest(request=generate)):
        assert grpc_reading.is_short(request.SerializeToString(), type(request)) == is_short


def test_a_photo_with_a_question_needs_no_worker_for_its_text():
    url = "data:image/jpeg;base64," + "A" * 2**20
    body = json.dumps({"messages": [{"role": "user", "content": [{"image_url": {"url": url}}]}]})
    assert http_bodies.is_short(bytearray(body.encode()))
    message = api.Message(role="user", parts=[api.Part(image=api.Media(url=url))])
    request = api.GenerateRequest(messages=[message])
    assert grpc_reading.is_short(request.SerializeToString(), api.GenerateRequest)


@pytest.mark.parametrize(("before", "after"), [(3000, 0), (0, 3000), (1500, 1500)])
def test_parts_count_on_either_side_of_a_photo(before, after):
    photo = {"image_url": {"url": "data:image/jpeg;base64," + "A" * 2**20}}
    content = [*["a"] * before, photo, *["a"] * after]
    body = json.dumps({"messages": [{"role": "user", "content": content}]})
    assert not http_bodies.is_short(bytearray(body.encode()))
