"""Options that change which token is chosen, on a model with a generation config of its own."""

import shutil
from collections import Counter

import numpy as np
import openai
import pytest
import torch

from tests.support.forked import serving_forked
from tests.support.reference import TOLERANCE, Case, Reference, greedy
from tests.support.tiny_families import write_json

CASE = Case(("Why is the sky blue?",))
TOKENS = 40


@pytest.fixture(scope="module")
def reference(tiny_llama, tmp_path_factory):
    folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("configured") / "model")
    write_json(
        folder / "generation_config.json",
        {"do_sample": True, "top_k": 1, "repetition_penalty": 1.7, "max_new_tokens": TOKENS},
    )
    return Reference(folder)


@pytest.fixture(scope="module")
def server(reference):
    with serving_forked(
        reference.folder, "--dtype=float32", "--max-num-batched-tokens=100", "--served-model-name=m"
    ) as server:
        yield server


@pytest.fixture(scope="module")
def complete(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
    return lambda prompt, **options: client.completions.create(model="m", prompt=prompt, **options)


def test_defaults_come_from_the_generation_config(reference, server):
    model, inputs = reference.model(), reference.inputs(CASE)
    penalized = greedy(model, inputs, TOKENS, repetition_penalty=1.7)
    assert penalized.token_ids != greedy(model, inputs, TOKENS).token_ids
    penalized.assert_matches(server.chat(CASE.message, temperature=None, max_tokens=None))


def test_presence_and_frequency_penalties_follow_openais_formula(reference, server):
    def penalize(ids, logits):
        for token_id, count in Counter(ids[0, length:].tolist()).items():
            logits[0, token_id] -= -0.9 + 0.4 * count
        logits[0, 70] += 1.5
        return logits

    length = len((inputs := reference.inputs(CASE))["input_ids"][0])
    expected = greedy(
        reference.model(), inputs, TOKENS, logits_processor=[lambda i, x: penalize(i, x.clone())]
    )
    options = {"presence_penalty": -0.9, "frequency_penalty": 0.4, "logit_bias": {"70": 1.5}}
    expected.assert_matches(CASE.ask(server, max_tokens=TOKENS, **options))
    assert expected.token_ids != CASE.ask(server, max_tokens=TOKENS).token_ids


def test_min_p_drops_tokens_far_less_likely_than_the_best(server):
    answer = CASE.ask(server, temperature=1, top_k=0, min_p=0.5, n=16, seed=0)
    gaps = [
        e["top_logprobs"][0]["logprob"] - e["logprob"]
        for c in answer.choices
        for e in c["logprobs"]["content"]
    ]
    assert 0.5 * np.log(2) < max(gaps) <= np.log(2) + 1e-6


def test_stop_token_ids_end_a_choice_but_not_before_min_tokens(server):
    options = {"logit_bias": {"70": 100}, "stop_token_ids": [70]}
    (at_once,), (later,) = (CASE.ask(server, min_tokens=n, **options).choices for n in (0, 3))
    assert (at_once["token_ids"], at_once["message"]["content"], at_once["stop_reason"]) == (
        [70],
        "",
        70,
    )
    assert (later["token_ids"].index(70), later["finish_reason"]) == (3, "stop")


def test_a_stop_string_waits_for_min_tokens_and_can_be_kept(reference, server):
    only_x = {"logit_bias": {reference.processor.convert_tokens_to_ids("x"): 100}, "stop": "xx"}
    assert CASE.ask(server, **only_x).text == ""
    assert CASE.ask(server, **only_x, include_stop_str_in_output=True, min_tokens=4).text == "x" * 5


def test_echo_scores_the_prompt_as_transformers_does_even_when_it_is_cached(reference, complete):
    text = "naïve 0123456789" * 15
    ids = reference.processor(text, return_tensors="pt").input_ids
    with torch.no_grad():
        expected = (
            reference.model()(ids).logits[0].log_softmax(1)[range(ids.shape[1] - 1), ids[0, 1:]]
        )
    for max_tokens in (0, 2):
        answer = complete(text, echo=True, logprobs=1, max_tokens=max_tokens)
        first, *scores = answer.choices[0].logprobs.token_logprobs
        assert (first, len(scores), answer.usage.completion_tokens) == (
            None,
            len(expected) + max_tokens,
            max_tokens,
        )
        np.testing.assert_allclose(scores[: len(expected)], expected, rtol=0, atol=TOLERANCE)
    continuation = complete(text, max_tokens=2).choices[0].text
    assert answer.choices[0].text == text + continuation
    assert (
        "".join(c.choices[0].text for c in complete(text, echo=True, max_tokens=2, stream=True))
        == text + continuation
    )


def test_a_prompt_has_exactly_one_bos(reference, server, complete):
    bos = reference.processor.bos_token
    prompts = [
        complete(text, extra_body={"return_token_ids": True}).choices[0].prompt_token_ids
        for text in ("Hi", bos + "Hi")
    ]
    for ids in [*prompts, Case((f"{bos}Hi",)).ask(server).prompt_token_ids]:
        assert (ids[0], ids.count(ids[0])) == (reference.processor.bos_token_id, 1)
