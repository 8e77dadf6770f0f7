"""Every back end that --kernels names, through the services, against transformers."""

import re

import pytest

from tectum_kernels.cpu import instruction_sets
from tests.support.forked import serving_forked
from tests.support.in_process import InProcess
from tests.support.media import picture
from tests.support.reference import Case, Reference, greedy

CASES = [
    Case(("Before", picture(0), "after.")),
    Case(([picture(1), picture(2)], "and", picture(3), "What happens?")),
]


@pytest.fixture(scope="module")
def expected(tiny_vlm):
    reference = Reference(tiny_vlm)
    return [greedy(reference.model(), reference.inputs(case), 8) for case in CASES]


@pytest.mark.parametrize("kernels", ["reference", *instruction_sets()])
def test_a_tiny_model_matches_in_small_chunks_on_larger_blocks(tiny_vlm, expected, kernels):
    flags = ["--dtype=float32", "--block-size=32", "--max-num-batched-tokens=7"]
    with serving_forked(tiny_vlm, f"--kernels={kernels}", *flags) as server:
        assert kernels in server.log
        for case, theirs in zip(CASES, expected, strict=True):
            theirs.assert_matches(case.ask(server))


def test_an_fp8_cache_holds_twice_the_tokens(tiny_llama):
    case, in_process = Case(("Why is the sky blue?",)), InProcess(Reference(tiny_llama).ours)
    tokens = []
    for dtype in ("auto", "fp8"):
        flags = [f"--kv-cache-dtype={dtype}", "--kv-cache-memory-bytes=3MiB", "--max-model-len=256"]
        with serving_forked(tiny_llama, *flags) as server:
            tokens.append(int(re.search(r"a KV cache of (\d+)", server.log)[1]))
            answer = case.ask(server, max_tokens=8)
        logits = in_process.logits(case, answer.token_ids, fp8=dtype == "fp8")
        assert answer.logprobs == pytest.approx(logits.log_softmax(1).amax(1).tolist(), abs=1e-5)
    assert tokens[1] == 2 * tokens[0]
