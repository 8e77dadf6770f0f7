"""Gateways of two releases share encoders and decode pods during an upgrade, so keys must agree.

The values are those of commit 014fd86. The pixels are raw, and of a size that the family does not
resize, so no version of a codec or of Pillow has a part in them.
"""

import numpy as np
import pytest

from tectum.gateway.generation.placement import affinity_key
from tectum.gateway.prompt.renderer import opening_of
from tectum.gateway.request import (
    Conversation,
    Frames,
    GenerationOptions,
    GenerationRequest,
    MediaPart,
    Message,
    RawImage,
)
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.planner import MediaKind
from tectum.models.registry import RegisteredModel
from tectum.v1.common_pb2 import ModelIdentity
from tests.support.prompts import Prompts, pixels_of

WEIGHTS = ModelIdentity(config_digest=b"config", weights_digest=b"weights", dtype="float32")


def raw_image(first_value):
    return RawImage(56, 56, bytes((first_value + i) % 251 for i in range(56 * 56 * 3)))


IMAGE = MediaPart(MediaKind.IMAGE, raw_image(0))
VIDEO = MediaPart(MediaKind.VIDEO, Frames(tuple(raw_image(n) for n in range(4)), fps=2))


@pytest.fixture(scope="module")
def builder(tiny):
    model = RegisteredModel(Checkpoint(tiny("qwen2_vl")))
    return Prompts(model)


def chat(*parts):
    return Conversation((Message("user", parts),))


def build(builder, conversation, weights=WEIGHTS, **options):
    request = GenerationRequest(conversation, GenerationOptions(**options))
    return builder.build(request, weights)


@pytest.mark.parametrize(
    ("part", "unit_keys", "routing_key"),
    [
        (
            "What <image> is it?",
            [],
            "b5baf61438e9e838efe64f1d7adf4659240c248fd15346462936b2ee129888b0",
        ),
        (
            IMAGE,
            ["cfdeabeae063b2b3fd1ba3de35839d88beabc292e67acfdb24fc9569f31c6364"],
            "c4eab9cf649db1ce3740cbcd8e696497535b746df87a150e1249ccb075133f4a",
        ),
        (
            VIDEO,
            [
                "76ad3b6085c8e9aec7f3ef9a7b25a2f3113bbf3ff0d143d6f578b42bcb2b8e10",
                "05e3b255880423ca5000a4fe4687d5cc972b78357ea1abe6e9b2e846f864afc6",
            ],
            "7517c27e84404201d1a53f6be4128c09dee1b3a86654f40009c69c56dbfb37c8",
        ),
    ],
    ids=["text", "image", "video"],
)
def test_unit_keys_and_routing_keys_are_the_released_ones(builder, part, unit_keys, routing_key):
    plan = build(builder, chat(part)).plan
    assert [unit.key.hex() for unit in plan.units] == unit_keys
    assert affinity_key(opening_of(chat(part), plan.token_ids), plan).hex() == routing_key


def test_a_prompt_moved_to_other_weights_is_as_if_built_for_them(builder):
    other = ModelIdentity(config_digest=b"config", weights_digest=b"tuned", dtype="bfloat16")
    conversation = chat(IMAGE, "and", VIDEO)
    first = build(builder, conversation, cache_salt="salt")
    moved = first.for_weights(other)
    assert moved.plan.spans == build(builder, conversation, other, cache_salt="salt").plan.spans
    assert not set(moved.plan.units) & set(first.plan.units)
    assert moved.plan.cache_salt == b"salt"
    for before, after in zip(pixels_of(first), pixels_of(moved), strict=True):
        assert np.array_equal(before.rgb, after.rgb)


def test_an_int8_towers_units_have_keys_of_their_own(builder):
    rounded = ModelIdentity(encoder_quantization="int8")
    rounded.MergeFrom(WEIGHTS)
    plain_keys, int8_keys = (
        {unit.key for unit in build(builder, chat(IMAGE, VIDEO), weights).plan.units}
        for weights in (WEIGHTS, rounded)
    )
    assert len(plain_keys | int8_keys) == 6
