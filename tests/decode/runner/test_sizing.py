from dataclasses import replace
from functools import partial

import pytest

from tectum.decode.engine.config import SpeculativeConfig
from tectum.decode.runner.sizing import engine_config
from tectum.runtime.errors import StartupError
from tectum.runtime.flag_types import AUTO_LENGTH
from tectum.runtime.settings import Settings

MIB = 2**20


def config(memory=2**40, on_gpu=False, state_blocks=0, groups=None, **flags):
    shape = {
        "max_positions": 1600,
        "block_bytes": MIB,
        "window_bytes": 1,
        "with_groups": partial(replace, state_blocks=state_blocks, **groups or {}),
        "longest_span": 320,
    }
    return engine_config(Settings(**flags), memory=memory, on_gpu=on_gpu, **shape)


def test_the_default_cache_holds_sixteen_contexts_or_a_quarter_of_memory():
    assert config().limits.num_blocks == 16 * 100
    assert config(memory=1000 * MIB).limits.num_blocks == 250
    assert config(swap_space=0.5).num_swap_blocks == 512


def test_speculation_is_on_by_default_only_on_a_cpu():
    assert config().speculative == SpeculativeConfig(5, 2, 4, max_step_rows=16)
    assert config(speculative_config={"method": "none"}).speculative is None
    assert config(on_gpu=True).speculative is None
    assert config(on_gpu=True, speculative_config={"method": "ngram"}).speculative


@pytest.mark.parametrize(
    ("options", "numbers"),
    [
        ({"method": "eagle", "num_speculative_tokens": 30}, (30, 2, 4, 31)),
        ({"prompt_lookup_max": 1}, (5, 1, 1, 16)),
        ({"prompt_lookup_min": 6, "prompt_lookup_max": None}, (5, 6, 6, 16)),
    ],
)
def test_the_defaults_of_speculation_give_way_to_what_is_asked(options, numbers):
    assert config(speculative_config=options).speculative == SpeculativeConfig(*numbers)


def test_a_context_that_cannot_fit_fails_at_start_up_saying_what_would():
    advice = "raise --kv-cache-memory-bytes to 100MiB, or lower --max-model-len to 800"
    with pytest.raises(StartupError, match=advice):
        config(kv_cache_memory_bytes=50 * MIB)
    assert config(kv_cache_memory_bytes=100 * MIB).limits.max_model_len == 1600
    assert config(kv_cache_memory_bytes=50 * MIB, max_model_len=800).limits.num_blocks == 50


def test_recurrent_states_and_their_snapshots_come_out_of_the_same_bytes():
    assert config(state_blocks=10).limits.num_blocks == 16 * (100 + 21 + 30)
    with pytest.raises(StartupError, match=r"1264 tokens beside a sequence's rec.* to 121MiB"):
        config(state_blocks=10, kv_cache_memory_bytes=100 * MIB)
    auto = config(state_blocks=10, kv_cache_memory_bytes=100 * MIB, max_model_len=AUTO_LENGTH)
    assert auto.limits.max_model_len == 1264


def test_sliding_layers_need_a_window_and_the_longest_chunk_however_long_the_context():
    def blocks(**options):
        groups = {"sliding_window": 161, "sliding_blocks": 5, **options.pop("groups", {})}
        return config(groups=groups, max_num_batched_tokens=33, **options).limits.num_blocks / 16

    assert blocks() == 100 + 5 * (11 + 2)
    assert blocks(max_model_len=800) == 50 + 5 * (11 + 2)
    assert blocks(max_model_len=64) == 4 + 5 * 4
    assert blocks(groups={"bidirectional_spans": True}) == 100 + 5 * (11 + 20) + 6


def test_auto_takes_the_most_context_that_the_model_and_the_cache_allow():
    def context(**flags):
        return config(max_model_len=AUTO_LENGTH, **flags).limits.max_model_len

    assert config(max_model_len=AUTO_LENGTH) == config()
    assert context(kv_cache_memory_bytes=50 * MIB + 1) == 800
    assert context(memory=40 * MIB) == 160
    assert context(memory=40 * MIB, on_gpu=True) == 640
    with pytest.raises(StartupError, match="holds 0 tokens"):
        context(kv_cache_memory_bytes=MIB - 1)


def test_more_context_than_the_model_has_or_more_cache_than_memory_is_refused():
    with pytest.raises(StartupError, match="1601, but the model has 1600"):
        config(max_model_len=1601)
    with pytest.raises(StartupError, match="2GiB, but this process may use 1GiB"):
        config(memory=2**30, kv_cache_memory_bytes=2**31)
