from tectum.encoder.profile_run import dummy_batch
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import RegisteredModel
from tectum.runtime.settings import Settings


def test_the_dummy_batch_is_full_of_the_largest_unit_that_the_options_allow(tiny):
    settings = Settings(mm_processor_kwargs={"max_pixels": 112**2})
    batch = dummy_batch(RegisteredModel(Checkpoint(tiny("qwen2_vl"))), settings, 40)
    assert [unit.rgb.shape for unit in batch] == [(1, 112, 112, 3)] * 2
