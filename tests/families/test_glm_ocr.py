"""What the tests of every family leave out for GLM-OCR: its image sizes, adapters and ranks."""

import pytest

from tests.support.fine_tunes import adapter
from tests.support.forked import serving_forked
from tests.support.media import picture
from tests.support.prompts import pixels_of, prompt_for
from tests.support.reference import Case, Reference, greedy


@pytest.fixture(scope="module")
def reference(tiny):
    return Reference(tiny("glm_ocr"))


@pytest.mark.parametrize("size", [(1, 1), (9, 400), (70, 60), (140, 126), (595, 842)], ids=str)
@pytest.mark.parametrize("options", [{}, {"size": {"shortest_edge": 30000, "longest_edge": 90000}}])
def test_a_page_is_resized_as_transformers_does(reference, size, options):
    case = Case((picture(0, size),), options)
    ((_, down, across),) = reference.processed(case)["image_grid_thw"].tolist()
    (pixels,) = pixels_of(prompt_for(reference.ours, case.message, mm_processor_kwargs=options))
    assert pixels.rgb.shape[1:3] == (14 * down, 14 * across)


@pytest.mark.slow
def test_an_adapter_on_two_ranks_equals_peft(reference, tmp_path):
    case = Case((picture(0), "Text Recognition:"))
    layers = r".*language_model.*_proj"
    tuned = adapter(reference.model(), tmp_path, target_modules=layers)
    flags = ["--dtype=float32", "--tensor-parallel-size=2", f"--lora-modules=tuned={tmp_path}"]
    with serving_forked(reference.folder, *flags) as server:
        answer = case.ask(server, model="tuned", max_tokens=24)
    greedy(tuned, reference.inputs(case), 24).assert_matches(answer)
