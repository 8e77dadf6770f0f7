from types import SimpleNamespace

import pytest

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.loading.vocabulary import stop_token_ids
from tests.support.tiny_families import write_json


@pytest.mark.parametrize(
    ("config", "generation_config", "expected"),
    [
        ({"eos_token_id": 1}, {"eos_token_id": [2, 3]}, {2, 3, 9}),
        ({"eos_token_id": 1}, {"temperature": 0.7}, {9}),
        ({"eos_token_id": 0, "text_config": {"eos_token_id": 4}}, None, {0, 9}),
        ({"text_config": {"eos_token_id": 4}}, None, {4, 9}),  # As Qwen3.5-0.8B was published.
        ({}, None, {9}),
    ],
)
def test_the_models_config_names_the_stop_tokens_if_there_is_no_generation_config(
    tmp_path, config, generation_config, expected
):
    write_json(tmp_path / "config.json", config)
    if generation_config:
        write_json(tmp_path / "generation_config.json", generation_config)
    assert stop_token_ids(Checkpoint(tmp_path), SimpleNamespace(eos_token_id=9)) == expected
