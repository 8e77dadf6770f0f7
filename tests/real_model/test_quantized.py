"""The default model, as the compressed-tensors package quantizes it."""

import pytest
import torch
from PIL import Image
from skimage import data

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import RegisteredModel
from tectum.runtime.settings import DEFAULT_MODEL
from tests.support.forked import serving_forked
from tests.support.in_process import InProcess
from tests.support.quantized import TEXT_LAYERS, compressed_tensors, fp8, int4
from tests.support.reference import TOLERANCE, Case

TOWER_LAYERS = r".*vision_model\.encoder\..*(_proj|fc1|fc2)"
CAT = Case((Image.fromarray(data.chelsea()), "What animal is this?"), {"do_image_splitting": False})


@pytest.mark.parametrize(
    "schemes",
    [
        {TEXT_LAYERS: int4(symmetric=False), TOWER_LAYERS: fp8()},
        pytest.param({TEXT_LAYERS: int4()}, marks=pytest.mark.slow),
        pytest.param(
            {TEXT_LAYERS: fp8("block", block_structure=[128, 128])}, marks=pytest.mark.slow
        ),
    ],
    ids=["4 bits with zero points and an FP8 tower", "4 bits", "block FP8"],
)
def test_it_names_the_cat_and_equals_its_dequantized_weights(tmp_path, schemes):
    source = Checkpoint.find(DEFAULT_MODEL, with_weights=True).folder
    folders = compressed_tensors(source, tmp_path, schemes, torch.bfloat16)
    with serving_forked(folders[0], "--max-model-len=512") as server:
        answer = CAT.ask(server, max_tokens=16, ignore_eos=False)
    assert "cat" in answer.text.lower().replace(".", " ").split(), answer.text
    ours, expected = (
        InProcess(RegisteredModel(Checkpoint(folder)), dtype="float32").logits(
            CAT, answer.token_ids
        )
        for folder in folders
    )
    print(f"{answer.text!r}: the logits differ by {(ours - expected).abs().max():.1e}")
    torch.testing.assert_close(ours, expected, rtol=0, atol=TOLERANCE)
