"""The real models' configs, templates and tensor names, which ../shared/checkpoints has."""

import random
import re
import shutil

import pytest
import torch

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.loading.loader import Loader
from tectum.models.quantization.awq import awq_group_size
from tectum.models.registry import Model
from tectum_kernels.cpu import CpuBackend
from tests.support import tiny_tokenizers
from tests.support.in_process import prompt_for
from tests.support.media import picture, user
from tests.support.reference import Case, Reference
from tests.support.server import ROOT

PUBLISHED = ROOT.parent / "shared/checkpoints"
TOKENIZERS = {
    "LLaVA-NeXT-Video-7B-hf": tiny_tokenizers.llava,
    "Llama-3.2-11B-Vision-Instruct": tiny_tokenizers.llama,
    "Qwen2-VL-2B-Instruct": tiny_tokenizers.qwen,
    "Qwen2-VL-2B-Instruct-AWQ": tiny_tokenizers.qwen,
    "Qwen2.5-VL-7B-Instruct": tiny_tokenizers.qwen,
    "Qwen2.5-VL-7B-Instruct-AWQ": tiny_tokenizers.qwen,
    "Qwen3-VL-4B-Instruct": tiny_tokenizers.qwen,
}
# LLaVA takes its features from the last layer but one.
NEVER_RUN = re.compile(r"vision_tower\.vision_model\.(post_layernorm|encoder\.layers\.23)\..*")

pytestmark = pytest.mark.skipif(not PUBLISHED.is_dir(), reason="../shared/checkpoints is missing")


def published_names(name):
    """Also their size in bytes, where it is known. An AWQ model's follow from its source's."""
    folder = PUBLISHED / name.removesuffix("-AWQ")
    if index := Checkpoint(folder).read_json("model.safetensors.index.json"):
        names, size = index["weight_map"], index["metadata"]["total_size"]
    else:
        depths = {"vision_tower": 24, "language_model": 32, "visual.blocks": 32, "model": 28}
        names, size = [], None
        for line in (folder / "tensor-names.txt").read_text().split():
            depth = next((count for start, count in depths.items() if line.startswith(start)), 0)
            numbers = range(depth) if depth else (0, 2)
            names += [line.replace(".N.", f".{number}.") for number in numbers]
    if not name.endswith("-AWQ"):
        return set(names), size
    parts = ("qweight", "qzeros", "scales")
    return {
        re.sub(r"(^model\.layers.*_proj)\.weight", rf"\1.{part}", n)
        for n in names
        for part in parts
    }, None


class MetaLoader(Loader):
    """Gives each name that the checkpoint has a tensor with no memory, of the shape asked for."""

    def __init__(self, names, group_size):
        backend = CpuBackend(torch.bfloat16)
        backend.device = torch.device("meta")
        super().__init__(dict.fromkeys(names), backend, group_size)
        self.read = {}

    def _view(self, name, *shape):
        assert self.has(name), f"the checkpoint has no {name}"
        dtype = torch.int32 if name.endswith((".qweight", ".qzeros")) else torch.bfloat16
        return self.read.setdefault(name, torch.empty(shape, dtype=dtype, device="meta"))


@pytest.mark.parametrize("name", TOKENIZERS)
def test_every_published_tensor_finds_its_place_and_every_parameter_is_filled(name):
    model, (names, size) = Model(Checkpoint(PUBLISHED / name)), published_names(name)
    loader = MetaLoader(names, awq_group_size(model.checkpoint, None))
    model.load_tower(loader)
    model.load_decoder(loader)
    assert loader.read.keys() == {name for name in names if not NEVER_RUN.fullmatch(name)}
    assert size in (None, sum(tensor.nbytes for tensor in loader.read.values()))


@pytest.fixture(scope="module", params=[name for name in TOKENIZERS if "AWQ" not in name])
def reference(request, tmp_path_factory):
    """The published settings and template, with a tiny tokenizer."""
    folder = tmp_path_factory.mktemp("published")
    TOKENIZERS[request.param](folder)
    shutil.copytree(
        PUBLISHED / request.param, folder, dirs_exist_ok=True, copy_function=shutil.copyfile
    )
    return Reference(folder)


def test_prompt_ids_equal_transformers_for_media_of_many_shapes(reference):
    rng = random.Random(0)
    for _ in range(12):
        size = (rng.randint(20, 1300), rng.randint(20, 900))
        parts = [picture(0, size), "Describe it."]
        if "video" in reference.kinds and rng.random() < 0.4:
            parts.insert(0, [picture(1, size[::-1]).reduce(3)] * rng.randint(2, 5))
        case = Case(tuple(parts), fps=reference.planner.default_fps if len(parts) > 2 else 1)
        theirs, plan = reference.processed(case), prompt_for(reference.ours, case.message).plan
        assert plan.token_ids.tolist() == theirs["input_ids"][0].tolist(), size
        for span in plan.cross_spans:
            assert (span.unit.rows, span.keys) == (6404, 1601 * theirs["aspect_ratio_mask"].sum())


def test_a_system_message_in_parts_reaches_the_template_as_text(reference):
    system = {"role": "system", "content": [{"type": "text", "text": "Be brief."}]}
    ids = prompt_for(reference.ours, system, user("Hello")).plan.token_ids
    text = reference.processor.tokenizer.decode(ids)
    assert ("Be brief." in text, "Hello" in text, "'type'" in text) == (True, True, False)
