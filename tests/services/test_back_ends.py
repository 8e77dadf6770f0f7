"""Every back end that --kernels names, through the services, against transformers."""

import pytest

from tectum_kernels.cpu import instruction_sets
from tests.support.media import picture
from tests.support.reference import Case, Reference, greedy
from tests.support.server import serving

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
    with serving(tiny_vlm, f"--kernels={kernels}", *flags) as server:
        assert kernels in server.log
        for case, theirs in zip(CASES, expected, strict=True):
            theirs.assert_matches(case.ask(server))
