"""A gateway with an encoder and two decode pods, and checks that they never change an answer."""

import os
import secrets
from contextlib import ExitStack, contextmanager

from tectum import Client, SamplingParams
from tests.support import faulty
from tests.support.forked import ForkedServer
from tests.support.media import picture
from tests.support.server import eventually


@contextmanager
def serving_two_pods(folder, fault_file):
    faulty.set_fault(fault_file, "")
    options = {"patch": faulty.patch, "env": os.environ | {"FAULT": str(fault_file)}}
    with ExitStack() as stack:
        roles = ("encoder", "decode", "decode")
        pods = [stack.enter_context(ForkedServer(role, folder, **options)) for role in roles]
        links = [f"--{role}={pod.address}" for role, pod in zip(roles, pods, strict=True)]
        gateway = stack.enter_context(ForkedServer("gateway", folder, *links)).wait_until_ready()
        eventually(lambda: {pod.state for pod in gateway.status()} == {"ready"})
        gateway.encoder, gateway.fault = pods[0], fault_file
        gateway.decoders = {pod.address: pod for pod in pods[1:]}
        yield gateway


def assert_same_bits_after_a_failover(gateway):
    """It kills one of the pods."""
    messages = [{"role": "user", "content": [picture(0), "What is it?"]}]
    sampling = SamplingParams(n=2, seed=1, max_tokens=600, ignore_eos=True, logprobs=1)

    def tokens(responses):
        ordered = sorted(responses, key=lambda response: response.index)
        return [(r.index, r.token_ids[0], r.logprobs[0]) for r in ordered]

    with Client(gateway.address) as client:
        faulty.set_fault(gateway.fault, "slow 0.05")  # Or the answer may end before the kill.
        stream = client.stream_chat(messages, sampling)
        begun = [next(stream) for _ in range(12)]
        (busy,) = [p for p in gateway.status() if p.address in gateway.decoders and p.load]
        gateway.decoders.pop(busy.address).process.kill()
        faulty.set_fault(gateway.fault, "")
        moved = tokens([*begun, *stream])
        assert gateway.metrics()["tectum_failovers_total"] == 1
        assert moved == tokens(client.stream_chat(messages, sampling, cache_salt="alone"))


def shared_length(first, second):
    pairs = zip(first.prompt_token_ids, second.prompt_token_ids, strict=False)
    return next(index for index, (one, other) in enumerate(pairs) if one != other)


def ask_after(gateway, earlier, later):
    """The two answers. The later must need no encoder, and equal what an empty cache gives."""
    options = {"cache_salt": secrets.token_hex(), "chat_template_kwargs": {"enable_thinking": True}}
    first = gateway.chat(*earlier, **options)
    with gateway.encoder.counting() as rise:
        second = gateway.chat(*later, **options)
    assert {rise[name] for name in rise if name.startswith("tectum_encoder_units_total")} == {0}
    assert second.choices == gateway.chat(*later, **options | {"cache_salt": "cold"}).choices
    return first, second
