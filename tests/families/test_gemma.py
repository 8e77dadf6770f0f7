"""Gemma 3 and Gemma 4 against transformers, and faults that the comparison would notice."""

import functools
import itertools
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import RegisteredModel
from tectum.protocol.plan import Pixels
from tectum.protocol.sampling import Sampling
from tectum_kernels.cpu import CpuBackend
from tests.support import fine_tunes, tiny_gemmas
from tests.support.in_process import InProcess
from tests.support.media import picture
from tests.support.offline import TINY_UNITS, Job, Offline
from tests.support.prompts import prompt_for
from tests.support.reference import (
    TOLERANCE,
    Reference,
    error_ratios,
    greedy,
    prefilled_logits,
    standard_cases,
)
from tests.support.routing import routed_alike
from tests.support.tiny_gemmas import WINDOW

GEMMAS = ["gemma3", "gemma4", "gemma4_e2b", "gemma4_moe"]
# Longer than the window, whose edge therefore passes through the end of the last image.
ANSWER = torch.randint(5, 256, [WINDOW + 8], generator=torch.Generator().manual_seed(0)).tolist()
SCENES = [picture(seed, (112, 84)) for seed in (2, 3)]


class Comparison:
    def __init__(self, folder):
        self.reference = Reference(folder)
        self.model = self.reference.model()
        self.ours = InProcess(self.reference.ours, dtype="float32")
        cases = standard_cases(self.reference, picture(0, (150, 90)), picture(1, (50, 100)), SCENES)
        self.cases = {name: case for name, case in cases.items() if name != "video and image"}
        self.inputs = {name: self.reference.inputs(case) for name, case in self.cases.items()}
        self.exact = {
            name: prefilled_logits(self.model, inputs, ANSWER)
            for name, inputs in self.inputs.items()
        }

    def error(self, name="image"):
        logits = self.ours.logits(self.cases[name], ANSWER)
        return (logits.log_softmax(1) - self.exact[name].log_softmax(1)).abs().max()


@pytest.fixture(scope="module")
def compare(tiny):
    return functools.cache(lambda name: Comparison(tiny(name)))


@pytest.mark.parametrize("name", GEMMAS)
def test_float32_matches_with_the_windows_edge_inside_an_image(compare, name):
    comparison = compare(name)
    for title, case in comparison.cases.items():
        plan = prompt_for(comparison.reference.ours, case.message).plan
        assert plan.token_ids.tolist() == comparison.inputs[title]["input_ids"][0].tolist()
        prompt = len(plan.token_ids)
        assert prompt > WINDOW
        first_keys = range(prompt - WINDOW, prompt - WINDOW + len(ANSWER))
        assert title == "text" or plan.spans[-1].end - 1 in first_keys
        assert comparison.error(title) < TOLERANCE, title


@pytest.mark.parametrize("name", GEMMAS)
def test_bfloat16_errs_at_most_1_5_times_as_much_as_transformers(compare, name):
    comparison = compare(name)
    ours = InProcess(comparison.reference.ours, dtype="bfloat16")
    theirs = comparison.reference.model(torch.bfloat16)
    for title, case in comparison.cases.items():
        inputs, routing = comparison.inputs[title], nullcontext()
        if ours.decoder.spec.experts:
            routing = routed_alike(comparison.model, theirs, ours.decoder.backend)
        with routing:
            exact = prefilled_logits(comparison.model, inputs, ANSWER)
            their_logits = prefilled_logits(theirs, inputs, ANSWER)
            our_logits = ours.logits(case, ANSWER)
        assert max(error_ratios(our_logits, their_logits, exact)) <= 1.5, title


@pytest.mark.parametrize(
    ("name", "in_sliding", "in_full"),
    [("gemma3", True, True), ("gemma4", True, False), ("gemma4_e2b", False, False)],
)
def test_an_image_must_attend_both_ways_in_just_these_layers(
    compare, monkeypatch, name, in_sliding, in_full
):
    comparison = compare(name)
    decoder, spec = comparison.ours.decoder, comparison.ours.decoder.spec
    for sliding, full in itertools.product([True, False], repeat=2):
        window = replace(spec.sliding_window, bidirectional_spans=sliding)
        changed = replace(spec, sliding_window=window, bidirectional_spans=full)
        monkeypatch.setattr(decoder, "spec", changed)
        for title in comparison.cases.keys() & {"image", "video"}:
            if (sliding, full) == (in_sliding, in_full):
                assert comparison.error(title) < TOLERANCE
            else:
                assert comparison.error(title) > 50 * TOLERANCE, (title, sliding, full)


def a_window_one_token_longer(spec):
    return replace(spec, sliding_window=replace(spec.sliding_window, size=WINDOW + 1))


def a_window_one_token_shorter(spec):
    return replace(spec, sliding_window=replace(spec.sliding_window, size=WINDOW - 1))


def no_soft_cap(spec):
    return replace(spec, logit_soft_cap=None)


def every_feature_turns_in_full_layers(spec):
    frequencies = spec.rotary.frequencies
    turning = frequencies[1] ** torch.arange(len(frequencies)).numpy()
    return replace(spec, rotary=replace(spec.rotary, frequencies=turning.astype("float32")))


def no_linear_scaling(spec):
    return replace(spec, rotary=replace(spec.rotary, frequencies=8 * spec.rotary.frequencies))


def the_usual_attention_scale(spec):
    return replace(spec, attention_scale=None)


def no_value_norm(spec):
    return replace(spec, value_norm=False)


def the_first_layers_keys_are_shared(spec):
    return replace(spec, kv_sharing={4: 0, 5: 1})


IN_ANY = [a_window_one_token_longer, a_window_one_token_shorter, the_usual_attention_scale]
FAULTS_OF_THE_SPEC = {
    "gemma3": [*IN_ANY, no_linear_scaling],
    "gemma4": [*IN_ANY, no_soft_cap, every_feature_turns_in_full_layers, no_value_norm],
    "gemma4_e2b": [the_first_layers_keys_are_shared],
}


@pytest.mark.parametrize("name", FAULTS_OF_THE_SPEC)
def test_each_misreading_of_the_config_moves_the_logprobs_far_past_the_tolerance(
    compare, monkeypatch, name
):
    comparison = compare(name)
    for fault in FAULTS_OF_THE_SPEC[name]:
        model = RegisteredModel(Checkpoint(comparison.reference.folder))
        model.spec = replace(model.spec, decoder=fault(model.spec.decoder))
        monkeypatch.setattr(comparison, "ours", InProcess(model, dtype="float32"))
        assert comparison.error("text") > 50 * TOLERANCE, fault.__name__


@pytest.mark.parametrize(
    ("name", "part"), [("gemma4_e2b", "clipped_linears"), ("gemma4", "standardize")]
)
def test_a_tower_without_one_of_its_parts_would_be_noticed(compare, monkeypatch, name, part):
    comparison = compare(name)
    model = RegisteredModel(Checkpoint(comparison.reference.folder))
    model.spec = replace(model.spec, **{part: False})
    monkeypatch.setattr(comparison, "ours", InProcess(model, dtype="float32"))
    assert comparison.error() > 50 * TOLERANCE


@pytest.mark.parametrize(
    ("name", "kernel"), [("gemma4_e2b", "multiply"), ("gemma4_moe", "scale_routing")]
)
def test_a_kernel_that_did_nothing_would_be_noticed(compare, monkeypatch, name, kernel):
    monkeypatch.setattr(compare(name).ours.decoder.backend, kernel, lambda *_: None)
    assert compare(name).error("text") > 50 * TOLERANCE


def test_a_media_token_in_an_answer_is_embedded_as_in_transformers(compare):
    comparison = compare("gemma4_e2b")
    answer = [*comparison.reference.ours.spec.media_token_ids, 7]
    expected = greedy(comparison.model, comparison.inputs["text"], len(answer), forced=answer)
    logits = comparison.ours.logits(comparison.cases["text"], answer)
    torch.testing.assert_close(logits, expected.logits, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize(
    ("build", "config"),
    [
        (tiny_gemmas.gemma3_text, {"attention_bias": True, "tie_word_embeddings": False}),
        (tiny_gemmas.gemma3_text, {"sliding_window_pattern": 1}),
        (tiny_gemmas.gemma4_text, tiny_gemmas.E2B_TEXT | {"attention_k_eq_v": True}),
    ],
    ids=["gemma3", "gemma3 with no window", "gemma4"],
)
def test_a_text_model_matches_too(tmp_path, build, config):
    comparison = Comparison(build(tmp_path, **config))
    assert not comparison.ours.decoder.spec.has_bidirectional_spans
    assert comparison.error("text") < TOLERANCE


@pytest.mark.parametrize("name", ["gemma3", "gemma4_e2b", "gemma4_moe"])
def test_an_adapter_for_every_linear_layer_equals_peft(compare, tmp_path, name):
    comparison = compare(name)
    targets = tiny_gemmas.lora_targets(name)
    adapted = fine_tunes.adapter(comparison.reference.model(), tmp_path, **targets)
    expected = prefilled_logits(adapted, comparison.inputs["image"], ANSWER)
    assert (expected - comparison.exact["image"]).abs().max() > 50 * TOLERANCE
    if name == "gemma4_e2b":  # Older adapters also have the k_proj that a sharing layer never runs.
        tensors = load_file(file := tmp_path / "adapter_model.safetensors")
        for key in [key for key in tensors if ".layers.2.self_attn.k_proj." in key]:
            tensors[key.replace(".layers.2.", ".layers.4.")] = tensors[key].clone()
        save_file(tensors, file)
    ours = InProcess(comparison.reference.ours, {"tuned": str(tmp_path)}, dtype="float32")
    logits = ours.logits(comparison.cases["image"], ANSWER, "tuned")
    torch.testing.assert_close(logits, expected, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["gemma3", "gemma4_e2b", "gemma4_moe"])
def test_the_bits_are_the_same_alone_in_a_batch_and_in_tiny_chunks(tiny, name, dtype):
    offline = Offline(RegisteredModel(Checkpoint(tiny(name))), CpuBackend(dtype))
    sampling = Sampling(12, top_logprobs=3, seed=1)
    jobs = [
        Job(sampling, WINDOW - 4, [TINY_UNITS[name]] * 2, seed=0),
        Job(sampling, 2 * WINDOW, seed=1),
        Job(sampling, WINDOW - 4, seed=2),
    ]
    alone = [offline.start(eager=True).run([job])[0] for job in jobs]
    assert offline.start().run(jobs) == alone
    assert offline.start(tokens=5, block_size=48).run(jobs) == alone


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "gemma4_e2b"])
def test_a_units_bits_depend_on_neither_its_batch_nor_the_threads(compare, name):
    tower = compare(name).ours.tower
    shape = (1, 32, 32) if name == "gemma3" else (1, 108, 132)  # So that torch splits its work.
    generator = torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (3, *shape, 3), dtype=torch.uint8, generator=generator)
    units = [*map(Pixels, pixels.numpy())]
    alone = torch.cat([tower.encode([unit])[0] for unit in units])
    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        assert torch.equal(torch.cat(tower.encode(units)), alone)
    finally:
        torch.set_num_threads(threads)


def test_a_rows_soft_capped_logits_have_the_same_bits_in_any_batch(compare):
    decoder = compare("gemma4").ours.decoder
    rows = torch.randn(200, decoder.spec.hidden_size, generator=torch.Generator().manual_seed(0))
    alone = torch.cat([decoder.logits(row) for row in rows.split(1)])
    assert torch.equal(decoder.logits(rows), alone)
