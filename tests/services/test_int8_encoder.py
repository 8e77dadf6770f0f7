"""Encoders with and without --encoder-quantization beside one decode pod, as in a rollout."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest

from tectum.protocol import wire
from tectum.v1.encoder_pb2 import EncodeRequest
from tectum.v1.encoder_pb2_grpc import EncoderServiceStub
from tests.decode.engine.harness import unit
from tests.support.forked import ForkedServer
from tests.support.media import picture, user, video_part
from tests.support.server import eventually, suspended

MISSES = "tectum_encoder_units_total:miss"
FRAMES = 12


def question(first_seed):
    return user(video_part([picture(first_seed + n) for n in range(FRAMES)]), "What happens?")


@pytest.fixture(scope="module")
def start(tiny_vlm):
    with contextlib.ExitStack() as stack:
        yield lambda role, *flags: stack.enter_context(ForkedServer(role, tiny_vlm, *flags))


@pytest.fixture(scope="module")
def decode(start):
    return start("decode")


@pytest.fixture(scope="module")
def rounded(start):
    return start("encoder", "--encoder-quantization=int8").wait_until_ready()


@pytest.fixture(scope="module")
def gateway_for(start, decode):
    def gateway_for(*encoders):
        links = [f"--decode={decode.address}", *(f"--encoder={pod.address}" for pod in encoders)]
        gateway = start("gateway", *links).wait_until_ready()
        eventually(lambda: {pod.state for pod in gateway.status()} == {"ready"})
        return gateway

    return gateway_for


@pytest.fixture(scope="module")
def all_int8(gateway_for, rounded):
    return gateway_for(rounded)


def test_the_log_and_the_status_show_it(all_int8, rounded):
    assert "the vision tower's blocks run in int8" in rounded.log
    shown = {pod.role: pod.encoder_quantization for pod in all_int8.status()}
    assert shown == {"gateway": "", "encoder": "int8", "decode": ""}


def test_it_refuses_a_key_from_a_gateway_that_names_no_weights(rounded):
    request = EncodeRequest(unit=wire.unit_to_wire(unit(b"a", 4)))
    with pytest.raises(grpc.RpcError, match="other weights"):
        next(EncoderServiceStub(rounded.channel).Encode(iter([request])))


def test_no_request_or_cache_mixes_the_two_kinds(start, gateway_for, decode, rounded, all_int8):
    plain = start("encoder")
    mixed = gateway_for(plain, rounded)
    with plain.counting() as in_plain, rounded.counting() as in_rounded:
        plain_answer = mixed.chat(question(0), cache_salt="shared")
    assert (in_plain[MISSES], in_rounded[MISSES]) == (FRAMES, 0)

    int8_answer = all_int8.chat(question(0), cache_salt="shared")
    assert int8_answer.choices == all_int8.chat(question(0)).choices != plain_answer.choices
    assert int8_answer.cached_tokens < mixed.chat(question(0), cache_salt="shared").cached_tokens

    # Decode has the plain KV of this prompt's first video when the plain encoder is lost.
    longer = [question(0), question(100)]
    with ThreadPoolExecutor() as threads, suspended(psutil.Process(plain.process.pid)):
        moved = threads.submit(mixed.chat, *longer, cache_salt="shared")
        eventually(lambda: decode.metrics()["tectum_embedding_window_bytes"])
        plain.process.kill()
    assert moved.result().choices == all_int8.chat(*longer).choices
    mixed.wait_until_nothing_is_held()
