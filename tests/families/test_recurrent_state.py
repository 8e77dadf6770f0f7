"""Qwen3.5 with experts: its state never changes an answer, and follow-ups come from the cache."""

import secrets
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch

from tectum import Client, SamplingParams
from tectum.decode.runner.executor import Executor
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import RegisteredModel
from tectum.protocol.sampling import Sampling
from tectum_kernels.cpu import CpuBackend
from tests.support.media import image_part, picture, user, video_part
from tests.support.offline import TINY_UNITS, Job, Offline
from tests.support.server import Server, eventually

FAMILY = "qwen3_5_moe"
SEEDED = Sampling(40, top_logprobs=3, seed=1)
JOBS = [
    Job(SEEDED, 37, [TINY_UNITS[FAMILY]], seed=0),
    Job(replace(SEEDED, n=3), 21, seed=1),
    Job(replace(SEEDED, n=2, use_beam_search=True), 30, seed=2),
    Job(SEEDED, 45, seed=3),
]


def by_choice(answers):
    return [sorted(tokens, key=lambda chosen: chosen.choice) for tokens in answers]


@pytest.fixture(scope="module", params=[torch.float32, torch.bfloat16], ids=str)
def offline(request, tiny):
    offline = Offline(RegisteredModel(Checkpoint(tiny(FAMILY))), CpuBackend(request.param))
    offline.alone = by_choice(offline.start(eager=True).run([job])[0] for job in JOBS)
    return offline


def test_the_bits_are_the_same_in_a_batch_and_then_from_the_cache(offline):
    assert by_choice(offline.start().run(JOBS)) == offline.alone
    assert offline.engine.prompt_tokens["hit"] == 0
    assert by_choice(offline.run(JOBS)) == offline.alone
    assert offline.engine.prompt_tokens["miss"] == offline.engine.prompt_tokens["hit"] + 2 * len(
        JOBS
    )


def test_the_bits_are_the_same_in_tiny_chunks_and_in_other_blocks(offline):
    assert by_choice(offline.start(tokens=3, block_size=48).run(JOBS)) == offline.alone


@pytest.mark.parametrize(("how", "swap_blocks"), [("swap", 4096), ("recompute", 0)])
def test_the_bits_are_the_same_after_preemption(offline, how, swap_blocks):
    offline.start(blocks=12, states=3, swap_blocks=swap_blocks)
    assert by_choice(offline.run(JOBS)) == offline.alone
    assert offline.engine.scheduler.preemptions[how] > 0


def test_the_bits_are_the_same_when_batches_fail_after_writing_their_states(offline, monkeypatch):
    def fail_if_wide(self, rows, compute_logits=Executor.compute_logits):
        if len(rows) > 3:
            failures.append(rows)
            raise MemoryError
        return compute_logits(self, rows)

    failures = []
    monkeypatch.setattr(Executor, "compute_logits", fail_if_wide)
    assert by_choice(offline.start().run(JOBS)) == offline.alone
    assert failures


@pytest.fixture(scope="module")
def gateway(tiny):
    """With two decode pods, of which the first test kills one."""
    with ExitStack() as stack:
        roles = ("encoder", "decode", "decode")
        pods = [stack.enter_context(Server(role, tiny(FAMILY))) for role in roles]
        links = [f"--{role}={pod.address}" for role, pod in zip(roles, pods, strict=True)]
        gateway = stack.enter_context(Server("gateway", tiny(FAMILY), *links)).wait_until_ready()
        eventually(lambda: {pod.state for pod in gateway.status()} == {"ready"})
        gateway.encoder = pods[0]
        gateway.decoders = {pod.address: pod for pod in pods[1:]}
        yield gateway


def test_the_bits_are_the_same_after_a_failover(gateway):
    messages = [{"role": "user", "content": [picture(0), "What is it?"]}]
    sampling = SamplingParams(n=2, seed=1, max_tokens=600, ignore_eos=True, logprobs=1)

    def tokens(responses):
        ordered = sorted(responses, key=lambda response: response.index)
        return [(r.index, r.token_ids[0], r.logprobs[0]) for r in ordered]

    with Client(gateway.address) as client:
        stream = client.stream_chat(messages, sampling)
        begun = [next(stream) for _ in range(12)]
        (busy,) = [p for p in gateway.status() if p.address in gateway.decoders and p.load]
        gateway.decoders.pop(busy.address).process.kill()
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


MEDIA = {
    "text": [],
    "image": [image_part(picture(1, (160, 96)))],
    "video": [video_part([picture(seed, (96, 64)) for seed in range(3)])],
}


@pytest.mark.parametrize("media", MEDIA)
def test_a_follow_up_prefills_nothing_from_before_the_end_of_the_last_user_turn(gateway, media):
    asked = [{"role": "system", "content": "Be brief."}, user(*MEDIA[media], "What is that?")]
    answered = {"role": "assistant", "reasoning": "It looks round.", "content": "A ball."}
    first, second = ask_after(gateway, asked, [*asked, answered, user("Which colour?")])
    end_of_turn = gateway.http.post("/tokenize", json={"prompt": "<|im_end|>"}).json()["tokens"][0]
    last_turn_ends = len(first.prompt_token_ids) - first.prompt_token_ids[::-1].index(end_of_turn)
    assert second.cached_tokens == last_turn_ends
    assert media != "text" or len(first.prompt_token_ids) < 100


@pytest.mark.parametrize("media", ["image", "video"])
def test_a_second_question_prefills_nothing_from_before_the_end_of_the_media(gateway, media):
    first, second = ask_after(gateway, *([user(*MEDIA[media], text)] for text in ("Who?", "1 + 1")))
    assert second.cached_tokens == shared_length(first, second) - 1  # That is <|vision_end|>.


def test_a_follow_up_to_a_turn_with_tool_calls_goes_on_from_the_users_question(gateway):
    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    call = {"id": "1", "type": "function", "function": function}
    asked = [user("Hello, are you there?"), {"role": "assistant", "content": "Yes."}, user("Rain?")]
    looked_up = [
        {"role": "assistant", "reasoning": "I must look.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Sun."},
    ]
    followed_up = [{"role": "assistant", "content": "No."}, user("And tomorrow?")]
    _, second = ask_after(gateway, asked + looked_up, asked + looked_up + followed_up)
    question = gateway.http.post(
        "/tokenize", json={"messages": asked, "add_generation_prompt": False}
    )
    assert second.cached_tokens == question.json()["count"] - 1  # That is its last newline.
