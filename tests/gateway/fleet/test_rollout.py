"""The policy alone, on pods whose state is set by hand. tests/cluster runs whole rollouts."""

import asyncio
from unittest.mock import Mock

import pytest

from tectum.gateway.fleet.membership import Fleet
from tectum.gateway.fleet.rollout import Superseded
from tectum.runtime import rpc
from tectum.runtime.errors import Unavailable
from tectum.runtime.settings import Settings
from tectum.v1.common_pb2 import ModelIdentity

OLD = ModelIdentity(config_digest=b"config", weights_digest=b"old")
NEW = ModelIdentity(config_digest=b"config", weights_digest=b"new")
OLD_INT8 = ModelIdentity(
    config_digest=b"config", weights_digest=b"old", encoder_quantization="int8"
)
SETTINGS = Settings(empty_tier_wait=0.01)


@pytest.fixture
def fleet(monkeypatch):
    monkeypatch.setattr(rpc, "internal_channel", Mock())  # No pod is ever called.
    return Fleet(SETTINGS, b"config")


def add_pod(tier, identity):
    pod = tier.pod_type(f"{tier.name} {len(tier.pods)}", SETTINGS)
    pod.identity = identity
    pod.up = pod.was_polled = True
    tier.pods[pod.address] = pod
    return pod


def any_pod(_):
    return True


def test_a_pod_with_new_weights_is_not_ready_until_it_has_a_partner(fleet):
    old_decoder = add_pod(fleet.decoders, OLD)
    add_pod(fleet.encoders, OLD)
    new_decoder = add_pod(fleet.decoders, NEW)
    assert fleet.rollout.may_serve(old_decoder)
    assert not fleet.rollout.may_serve(new_decoder)
    new_encoder = add_pod(fleet.encoders, NEW)
    assert fleet.rollout.may_serve(new_decoder)
    assert fleet.rollout.may_serve(new_encoder)


def test_only_media_need_an_encoder_with_the_same_weights(fleet):
    decoder = add_pod(fleet.decoders, NEW)
    add_pod(fleet.encoders, OLD)
    assert asyncio.run(fleet.rollout.decoders_for_new_request("", has_media=False)) == [decoder]
    with pytest.raises(Unavailable, match="no encoder pod has the same weights"):
        asyncio.run(fleet.rollout.decoders_for_new_request("", has_media=True))


def test_a_request_moves_to_new_weights_only_before_its_first_token(fleet):
    old_decoder = add_pod(fleet.decoders, OLD)
    new_decoder = add_pod(fleet.decoders, NEW)
    old_encoder = add_pod(fleet.encoders, OLD)
    add_pod(fleet.encoders, NEW)

    def before_first_token():
        return asyncio.run(fleet.rollout.decoders_before_first_token(OLD, any_pod, has_media=True))

    assert before_first_token() == [old_decoder]
    old_encoder.up = False
    assert before_first_token() == [new_decoder]
    assert asyncio.run(fleet.rollout.decoders_after_first_token(OLD, any_pod)) == [old_decoder]


def test_a_running_request_keeps_a_draining_encoder_until_it_has_gone(fleet):
    old_encoder = add_pod(fleet.encoders, OLD)
    add_pod(fleet.encoders, NEW)
    add_pod(fleet.decoders, NEW)
    old_encoder.draining = True
    assert asyncio.run(fleet.rollout.encoders_for(OLD)) == [old_encoder]
    old_encoder.up = False
    with pytest.raises(Superseded):
        asyncio.run(fleet.rollout.encoders_for(OLD))


def test_an_int8_encoder_serves_the_decode_pods_that_plain_ones_do(fleet):
    decoder = add_pod(fleet.decoders, OLD)
    plain, rounded = add_pod(fleet.encoders, OLD), add_pod(fleet.encoders, OLD_INT8)
    assert all(map(fleet.rollout.may_serve, (decoder, plain, rounded)))
    plain.up = False
    assert asyncio.run(fleet.rollout.decoders_for_new_request("", has_media=True)) == [decoder]


def test_a_new_request_gets_the_commoner_kind_of_encoder_and_keeps_it(fleet):
    decoder = add_pod(fleet.decoders, OLD)
    rounded, plain = [add_pod(fleet.encoders, OLD_INT8)], add_pod(fleet.encoders, OLD)
    assert fleet.rollout.identity_for(decoder) == OLD
    rounded.append(add_pod(fleet.encoders, OLD_INT8))
    assert fleet.rollout.identity_for(decoder) == OLD_INT8
    assert asyncio.run(fleet.rollout.encoders_for(OLD_INT8)) == rounded
    plain.draining = True
    assert fleet.rollout.identity_for(decoder, had=OLD) == OLD
    assert asyncio.run(fleet.rollout.encoders_for(OLD)) == [plain]


@pytest.mark.parametrize(("field", "value"), [("up", False), ("problem", "silent")])
def test_a_request_whose_kind_of_encoder_is_lost_starts_again_with_the_other(fleet, field, value):
    decoder = add_pod(fleet.decoders, OLD)
    add_pod(fleet.encoders, OLD_INT8)
    setattr(add_pod(fleet.encoders, OLD), field, value)
    with pytest.raises(Superseded, match="--encoder-quantization"):
        asyncio.run(fleet.rollout.encoders_for(OLD))
    assert fleet.rollout.identity_for(decoder, had=OLD) == OLD_INT8
