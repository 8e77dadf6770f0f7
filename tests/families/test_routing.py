"""Experts in bfloat16, where most of the error is from tokens that go to another expert."""

import pytest
import torch

from tests.support.in_process import InProcess
from tests.support.media import picture
from tests.support.reference import Reference, error_ratios, prefilled_logits, standard_cases

ANSWERS, TOKENS = 20, 64


@pytest.mark.parametrize(
    "name",
    [
        "qwen3_5_moe",
        "qwen3_vl_moe",
        "qwen3_moe",
        pytest.param("gemma4_moe", marks=pytest.mark.slow),
    ],
)
def test_bfloat16_errs_at_most_1_5_times_as_much_as_transformers_over_many_tokens(tiny, name):
    reference = Reference(tiny(name))
    exact, theirs = reference.model(), reference.model(torch.bfloat16)
    ours = InProcess(reference.ours)
    scenes = [picture(seed, (112, 84)) for seed in range(2, 5)]
    cases = [*standard_cases(reference, picture(0), picture(1, (50, 100)), scenes).values()]
    answers = torch.randint(256, (ANSWERS, TOKENS), generator=torch.Generator().manual_seed(0))
    rows = []
    for number, answer in enumerate(answers.tolist()):
        case = cases[number % len(cases)]
        inputs = reference.inputs(case)
        by_transformers = [prefilled_logits(model, inputs, answer) for model in (theirs, exact)]
        rows.append([ours.logits(case, answer), *by_transformers])
    assert max(error_ratios(*map(torch.cat, zip(*rows, strict=True)))) <= 1.5
