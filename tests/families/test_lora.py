from functools import partial

import pytest

from tests.support.fine_tunes import adapter
from tests.support.forked import serving_forked
from tests.support.media import picture
from tests.support.reference import TOLERANCE, Case, Reference, greedy
from tests.support.server import NO_SPECULATION

TOKENS = 32
CASE = Case((picture(0), "Describe the picture."))
ADAPTERS = {
    "everywhere": {},
    "odd": {
        "r": 3,
        "use_rslora": True,
        "target_modules": r".*language_model.*\.(q_proj|v_proj|up_proj)",
        "alpha_pattern": {"v_proj": 9},
        "rank_pattern": {"up_proj": 6},
    },
}
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj", "mlp.gate.weight"]}


@pytest.mark.parametrize(
    ("family", "max_loras"),
    [("qwen2_5_vl", 2), ("mllama", 1), pytest.param("qwen3_5_moe", 2, marks=pytest.mark.slow)],
)
def test_two_adapters_and_the_base_model_in_one_batch_each_equal_peft(
    tiny, tmp_path, family, max_loras
):
    reference = Reference(tiny(family))
    experts = EXPERTS if reference.ours.spec.decoder.experts else {}
    models = {
        name: adapter(reference.model(), tmp_path / name, **config | experts)
        for name, config in ADAPTERS.items()
    }
    models["base"] = reference.model()
    expected = {
        name: greedy(model, reference.inputs(CASE), TOKENS) for name, model in models.items()
    }
    for name in ADAPTERS:
        assert (expected[name].logits[0] - expected["base"].logits[0]).abs().max() > 50 * TOLERANCE

    modules = [f"{name}={tmp_path / name}" for name in ADAPTERS]
    flags = ["--dtype=float32", "--served-model-name=base", f"--max-loras={max_loras}"]
    with serving_forked(
        reference.folder, *flags, NO_SPECULATION, "--enable-lora", "--lora-modules", *modules
    ) as server:
        listed = {
            model["id"]: model["parent"] for model in server.http.get("/v1/models").json()["data"]
        }
        # One salt, so that only the adapter keeps their cached blocks apart.
        asks = [
            partial(CASE.ask, server, model=name, max_tokens=TOKENS, cache_salt="s")
            for name in models
        ]
        alone = [ask() for ask in asks]
        with server.counting() as rise:
            batched = server.at_once(asks)
        unknown = server.post(CASE.message, model="other")

    assert listed == {"base": None, "everywhere": "base", "odd": "base"}
    assert (unknown.status_code, "'odd'" in unknown.text) == (404, True)
    for name, first, second in zip(models, alone, batched, strict=True):
        expected[name].assert_matches(second)
        assert (first.choices, first.body["model"]) == (second.choices, name)
    all_three = rise["tectum_step_requests_bucket:4.0"] - rise["tectum_step_requests_bucket:2.0"]
    waited = rise["tectum_request_wait_seconds_total:lora_slots"]
    assert (all_three > 0, waited > 0) == (max_loras == 2, max_loras == 1)
