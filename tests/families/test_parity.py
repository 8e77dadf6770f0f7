"""Every family, as tiny random weights in the published layout, against transformers."""

import secrets
from dataclasses import replace
from functools import partial

import pytest
import torch

from tectum import Client, SamplingParams, Video
from tectum.decode.runner.kv_layout import KvLayout
from tectum.protocol.limits import DecodeLimits, blocks_for_states
from tectum_kernels.cpu import CpuBackend
from tests.support.forked import serving_forked
from tests.support.in_process import InProcess
from tests.support.media import image_part, picture, user, video_part
from tests.support.reference import (
    TOLERANCE,
    Reference,
    error_ratios,
    greedy,
    prefilled_logits,
    standard_cases,
)
from tests.support.routing import routed_alike
from tests.support.tiny_families import FAMILIES

TOKENS = 48
WIDE, TALL = picture(0, (150, 90)), picture(1, (50, 100))
SCENES = [picture(seed, (112, 84)) for seed in range(2, 7)]  # An odd number.
# Mllama has pages of both kinds, so it is preempted in both ways.
SWAPPING = {"qwen2_vl", "qwen3_vl", "qwen3_5", "mllama", "gemma4", "qwen2", "qwen3_moe", "opt"}
# Their prompts are long. test_gemma.py makes the same comparisons without the services.
SLOW = {"gemma4", "gemma4_e2b", "gemma4_moe"}
RUNS = [
    pytest.param(
        (name, "swap" if name in SWAPPING else "recompute"),
        marks=pytest.mark.slow if name in SLOW else (),
    )
    for name in FAMILIES
] + [("mllama", "recompute")]


class ServedFamily:
    def __init__(self, folder, preemption):
        self.reference, self.preemption = Reference(folder), preemption
        self.model = self.reference.model()
        self.cases = standard_cases(self.reference, WIDE, TALL, SCENES)
        self.expected = {name: self.greedy(case) for name, case in self.cases.items()}

    def greedy(self, case):
        return greedy(self.model, self.reference.inputs(case), TOKENS)

    def flags(self):
        """Tiny chunks, and a pool that holds little more than the longest request."""
        blocks = 1 + (max(len(e.prompt_token_ids) for e in self.expected.values()) + TOKENS) // 16
        spec = self.reference.ours.spec.decoder
        layout = KvLayout(spec, CpuBackend(torch.float32), 16)
        cross_blocks = 6 if spec.cross_layers else 0
        # Two requests must be able to start, or else neither would be preempted.
        for_states = blocks_for_states(layout.state_blocks, sequences=2)
        groups = layout.with_groups(DecodeLimits(1, 1, 7, 16, 1, 1))
        media = self.reference.ours.spec.media
        longest_span = min(media.largest_unit_rows if media else 0, 16 * blocks)
        for_windows = groups.blocks_for_windows(
            0, 16 * blocks, 1, groups.longest_chunk(longest_span)
        )
        # One window more, or a request's own answer would push its prompt's out of the cache.
        for_windows += groups.blocks_for_windows(0, 16 * blocks, 1, chunk=1)
        pool = (blocks + 1 + cross_blocks + for_states + for_windows) * layout.block_bytes
        limits = [f"--max-model-len={16 * blocks}", f"--kv-cache-memory-bytes={pool}"]
        swap = f"--swap-space={int(self.preemption == 'swap')}"
        return ["--dtype=float32", "--max-num-batched-tokens=7", swap, *limits]


@pytest.fixture(scope="module", params=RUNS, ids="-".join)
def family(request, tiny):
    name, preemption = request.param
    family = ServedFamily(tiny(name), preemption)
    with serving_forked(tiny(name), *family.flags()) as family.server:
        yield family


def test_each_case_matches_alone_and_then_from_the_prefix_cache(family):
    for name, case in family.cases.items():
        ask = partial(case.ask, family.server, max_tokens=TOKENS, cache_salt=secrets.token_hex())
        first, again = ask(), ask()
        family.expected[name].assert_matches(first)
        assert first.cached_tokens == 0 < again.cached_tokens
        spec = family.reference.ours.spec.decoder
        in_full_blocks = (len(first.prompt_token_ids) - 1) // 16 * 16
        if spec.has_bidirectional_spans and name != "text":  # A hit may go on to an image's end.
            assert again.cached_tokens >= in_full_blocks
        elif not spec.recurrent:  # There, a hit ends at a snapshot.
            assert again.cached_tokens == in_full_blocks
        assert again.choices == first.choices


def test_a_mixed_batch_matches_through_preemption(family):
    server, names = family.server, [*family.cases] * (10 // len(family.cases))
    asks = [partial(family.cases[name].ask, server, max_tokens=TOKENS) for name in names]
    with server.counting() as rise:
        answers = server.at_once(asks)
    for name, answer in zip(names, answers, strict=True):
        family.expected[name].assert_matches(answer)
    assert rise["tectum_step_requests_sum"] > rise["tectum_step_requests_count"]
    assert rise[f"tectum_preemptions_total:{family.preemption}"] > 0
    server.wait_until_nothing_is_held()


def test_the_comparison_would_notice_other_media(family):
    if "image" not in family.cases:
        assert family.server.children().keys() == {"gateway", "decode"}
        refusal = family.server.post(user(image_part(WIDE)))
        assert (refusal.status_code, "takes only text" in refusal.text) == (400, True)
    elif "video" not in family.cases:
        refusal = family.server.post(user(video_part(SCENES)))
        assert (refusal.status_code, "does not take video" in refusal.text) == (400, True)
    changes = {"image": picture(9, WIDE.size), "video": SCENES[::-1]}
    for name in changes.keys() & family.cases.keys():
        case = family.cases[name]
        changed = family.greedy(replace(case, parts=(changes[name], *case.parts[1:])))
        moved = changed.logits[0].log_softmax(0) - family.expected[name].logits[0].log_softmax(0)
        assert moved.abs().max() > 50 * TOLERANCE


def test_raw_prompts_and_bare_frames_match(family):
    sampling = SamplingParams(max_tokens=TOKENS, temperature=0, ignore_eos=True, logprobs=0)
    with Client(family.server.address) as client:
        for name, case in family.cases.items():
            text = family.reference.text(case)
            data = {"image": case.images, "video": [Video(scenes) for scenes in case.videos]}
            processor = family.reference.processor
            tokenizer = processor.tokenizer if family.reference.takes.images else processor
            token_ids = tokenizer(
                text, add_special_tokens=not text.startswith(tokenizer.bos_token or "?")
            ).input_ids
            for prompt in ({"prompt": text}, {"prompt_token_ids": token_ids}):
                output = client.generate(prompt | {"multi_modal_data": data}, sampling)
                family.expected[name].assert_matches_output(output)


def test_bfloat16_errs_at_most_1_5_times_as_much_as_transformers(family):
    reference = family.reference
    spec = reference.ours.spec.decoder
    ours, theirs = InProcess(reference.ours), reference.model(torch.bfloat16)
    for name, case in family.cases.items():
        exact, inputs = family.expected[name], reference.inputs(case)
        answer, exact_logits = exact.token_ids, exact.logits
        if spec.experts:
            # Rounding sends a token here and there to another expert, and whichever side that
            # befalls loses a case this short. test_routing.py lets both choose, over many tokens.
            with routed_alike(family.model, theirs, ours.decoder.backend):
                again = prefilled_logits(family.model, inputs, answer)
                their_logits = prefilled_logits(theirs, inputs, answer)
                our_logits = ours.logits(case, answer)
            torch.testing.assert_close(again, exact.logits, rtol=0, atol=TOLERANCE)
        elif spec.recurrent:
            # A few tokens err several times as much as the rest, and not the same few on each
            # side. So the largest errors are compared over a longer text, which begins alike.
            answer = answer * 8
            exact_logits = prefilled_logits(family.model, inputs, answer)
            torch.testing.assert_close(exact_logits[:TOKENS], exact.logits, rtol=0, atol=TOLERANCE)
            # torch's bfloat16 convolution is too slow to run for every token.
            their_logits = prefilled_logits(theirs, inputs, answer)
            our_logits = ours.logits(case, answer)
        else:
            their_logits = greedy(theirs, inputs, TOKENS, forced=answer).logits
            our_logits = ours.logits(case, answer)
        assert max(error_ratios(our_logits, their_logits, exact_logits)) <= 1.5
