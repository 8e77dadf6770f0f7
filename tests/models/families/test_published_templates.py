"""The real models' chat templates and processor settings, which ../shared/checkpoints has."""

import random
import shutil

import pytest

from tests.support import tiny_tokenizers
from tests.support.media import picture, user
from tests.support.prompts import prompt_for
from tests.support.published import SHARED_CHECKPOINTS
from tests.support.reference import Case, Reference

TOKENIZERS = {
    "LLaVA-NeXT-Video-7B-hf": tiny_tokenizers.llava,
    "Llama-3.2-11B-Vision-Instruct": tiny_tokenizers.llama,
    "Qwen2-VL-2B-Instruct": tiny_tokenizers.qwen,
    "Qwen2.5-VL-7B-Instruct": tiny_tokenizers.qwen,
    "Qwen3-VL-4B-Instruct": tiny_tokenizers.qwen,
    "Qwen3.5-0.8B": tiny_tokenizers.qwen3_5,
    "gemma-3-4b-it": tiny_tokenizers.gemma3,
    "gemma-4-E2B-it": tiny_tokenizers.gemma4,
}

pytestmark = pytest.mark.skipif(
    not SHARED_CHECKPOINTS.is_dir(),
    reason="it needs the published chat templates, and ../shared/checkpoints is missing",
)


@pytest.fixture(scope="module", params=TOKENIZERS)
def reference(request, tmp_path_factory):
    """The published settings and template, with a tiny tokenizer."""
    folder = tmp_path_factory.mktemp("published")
    TOKENIZERS[request.param](folder)
    shutil.copytree(
        SHARED_CHECKPOINTS / request.param,
        folder,
        dirs_exist_ok=True,
        copy_function=shutil.copyfile,
    )
    return Reference(folder)


def test_prompt_ids_equal_transformers_for_media_of_many_shapes(reference):
    rng = random.Random(0)
    for _ in range(12):
        size = (rng.randint(20, 1300), rng.randint(20, 900))
        parts = [picture(0, size), "Describe it."]
        if reference.takes.video_fps and rng.random() < 0.4:
            parts.insert(0, [picture(1, size[::-1]).reduce(3)] * rng.randint(2, 5))
        case = Case(tuple(parts), fps=reference.takes.video_fps if len(parts) > 2 else 1)
        theirs, plan = reference.processed(case), prompt_for(reference.ours, case.message).plan
        assert plan.token_ids.tolist() == theirs["input_ids"][0].tolist(), size
        for span in plan.cross_spans:
            assert (span.unit.rows, span.keys) == (6404, 1601 * theirs["aspect_ratio_mask"].sum())


def test_a_system_message_in_parts_reaches_the_template_as_text(reference):
    system = {"role": "system", "content": [{"type": "text", "text": "Be brief."}]}
    ids = prompt_for(reference.ours, system, user("Hello")).plan.token_ids
    text = reference.processor.tokenizer.decode(ids)
    assert ("Be brief." in text, "Hello" in text, "'type'" in text) == (True, True, False)
