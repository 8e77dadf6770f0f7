import pytest

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import Model

QWEN_SIZE = "Size(shortest_edge=None, longest_edge=None)"
RELEASED_SPELLINGS = {
    "llava_next_video": "VideoOptions(fps=None)",
    "mllama": "Options()",
    "qwen2_vl": f"Options(fps=None, min_pixels=None, max_pixels=None, size={QWEN_SIZE})",
    "smolvlm": "Options(fps=None, do_image_splitting=True, size=Size(longest_edge=128))",
}


@pytest.mark.parametrize("family", RELEASED_SPELLINGS)
def test_options_enter_a_units_key_as_in_earlier_releases(tiny, tiny_vlm, family):
    folder = tiny_vlm if family == "smolvlm" else tiny(family)
    options = Model(Checkpoint(folder)).load_planner().default_options
    assert repr(options) == RELEASED_SPELLINGS[family]
