"""A real decode pod's Multiplex stream, read as a gateway reads it."""

import contextlib
import queue
from collections import defaultdict

import pytest

from tectum.protocol import wire
from tectum.protocol.sampling import Finish, Sampling
from tectum.v1.decode_pb2 import DecodeServiceGenerateRequest as ToDecode
from tectum.v1.decode_pb2 import MultiplexRequest
from tectum.v1.decode_pb2_grpc import DecodeServiceStub
from tests.decode.engine.harness import plan_of, text
from tests.support.forked import ForkedServer
from tests.support.server import eventually


@pytest.fixture(scope="module")
def decode(tiny_llama):
    with ForkedServer("decode", tiny_llama, "--stream-delay=0", "--drain-seconds=500") as pod:
        yield pod.wait_until_ready()


def start(max_tokens, prompt=None, **sampling):
    sampling = wire.sampling_to_wire(Sampling(max_tokens, **sampling))
    plan = wire.plan_to_wire(plan_of(prompt or text(3)))
    return ToDecode(start={"plan": plan, "sampling": sampling})


class Stream(contextlib.AbstractContextManager):
    def __init__(self, decode):
        self.tokens, self.endings, self.accepted, self.messages = defaultdict(list), {}, [], 0
        self._requests = queue.SimpleQueue()
        self._call = DecodeServiceStub(decode.channel).Multiplex(iter(self._requests.get, None))

    def __exit__(self, *_):
        self._call.cancel()
        self._requests.put(None)

    def send(self, requests):
        entries = [
            {"call": call, "request": request} if request else {"call": call, "cancel": True}
            for call, request in requests.items()
        ]
        self._requests.put(MultiplexRequest(entries=entries))

    def read_until(self, condition=lambda: False):
        while not condition() and (message := next(self._call, None)) is not None:
            self.messages += 1
            self.accepted += message.accepted
            for call, columns in wire.read_plain_tokens(message.plain_tokens):
                self.tokens[call] += columns.tokens()
            for entry in message.responses:
                self.tokens[entry.call] += map(wire.token_from_wire, entry.response.tokens.tokens)
            self.endings |= {ending.call: ending for ending in message.endings}


def test_calls_share_each_steps_message_and_get_what_they_would_get_alone(decode):
    styles = [{}, {"n": 2}, {"top_logprobs": 2}, {"use_beam_search": True, "n": 2}]
    starts = {call: start(40, seed=call, **styles[call % 4]) for call in range(16)}
    with Stream(decode) as stream, decode.counting() as rise:
        stream.send(starts)
        stream.read_until(lambda: len(stream.endings) == 16)
    # Accepting the calls, and ending them, may take messages of their own.
    assert stream.messages <= rise["tectum_step_tokens_count"] + 3
    assert {ending.code for ending in stream.endings.values()} == {""}
    for call, request in starts.items():
        responses = DecodeServiceStub(decode.channel).Generate(iter([request]))
        alone = [wire.token_from_wire(token) for r in responses for token in r.tokens.tokens]
        assert stream.tokens[call] == alone


def test_a_call_is_refused_paused_and_cancelled_alone(decode):
    with Stream(decode) as stream:
        stream.send({1: start(1, prompt=[10**6]), 2: start(2000), 3: start(1030)})
        stream.read_until(lambda: len(stream.tokens[2]) + len(stream.tokens[3]) == 2048)
        assert stream.endings[1].code == "INVALID_ARGUMENT"
        assert "outside the vocabulary" in stream.endings[1].details

        stream.send({3: ToDecode(tokens_read=128)})
        stream.read_until(lambda: 3 in stream.endings)
        assert (len(stream.tokens[2]), len(stream.tokens[3])) == (1024, 1030)
        assert decode.metrics()["tectum_decode_requests"] == 1
        stream.send({2: None})
        decode.wait_until_nothing_is_held()


def test_the_calls_of_a_gateway_that_has_gone_are_freed(decode):
    with Stream(decode) as stream:
        stream.send({1: start(2000)})
        stream.read_until(lambda: stream.tokens[1])
    decode.wait_until_nothing_is_held()


def test_a_draining_pod_finishes_its_calls_takes_no_more_and_then_exits(decode):
    """It ends the pod, so it comes last."""
    with Stream(decode) as busy, Stream(decode) as idle:
        idle.send({1: start(1)})
        idle.read_until(lambda: idle.endings)
        busy.send({1: start(1030)})
        busy.read_until(lambda: len(busy.tokens[1]) == 1024)
        decode.process.terminate()
        idle.read_until()

        busy.send({2: start(1), 1: ToDecode(tokens_read=128)})
        busy.read_until()
    assert (len(busy.tokens[1]), busy.tokens[1][-1].finish) == (1030, Finish.LENGTH)
    assert (busy.accepted, busy.endings[2].try_another_pod) == ([1], True)
    eventually(lambda: decode.process.poll() == 0)
