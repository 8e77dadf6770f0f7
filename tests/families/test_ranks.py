"""Tensor parallelism on the CPU, through the running services."""

from functools import partial

import psutil
import pytest

from tests.support import fine_tunes, tiny_families, tiny_gemmas
from tests.support.forked import serving_forked
from tests.support.media import image_part, picture, user
from tests.support.reference import Reference
from tests.support.server import eventually

QUESTIONS = [user("Why is the sky blue?"), user(image_part(picture(0, (150, 90))), "What is it?")]
FLAGS = ["--dtype=float32", "--max-num-batched-tokens=16", "--max-model-len=128"]


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("mllama", 2),
        ("qwen3_5_moe", 2),
        pytest.param("qwen2_5_vl", 2, marks=pytest.mark.slow),
        pytest.param("qwen3_vl", 4, marks=pytest.mark.slow),
        pytest.param("qwen3_vl_moe", 2, marks=pytest.mark.slow),
        pytest.param("qwen3_5", 2, marks=pytest.mark.slow),
        pytest.param("awq experts", 2, marks=pytest.mark.slow),
        pytest.param("gemma3", 2, marks=pytest.mark.slow),
        # Two ranks split the sliding layers' KV heads, and each has the full layers' only one.
        pytest.param("gemma4_moe", 2, marks=pytest.mark.slow),
        pytest.param("gemma4_e2b", 4, marks=pytest.mark.slow),
    ],
)
def test_several_ranks_match_one_and_a_dead_rank_fails_health(tiny, tmp_path, name, ranks):
    if name == "awq experts":
        folder = tiny_families.qwen3_5_moe(tmp_path / "source", "modules", moe_intermediate_size=96)
    else:
        folder = tiny(name)
    adapter = tmp_path / "adapter"
    if name.startswith("gemma"):
        fine_tunes.adapter(Reference(folder).model(), adapter, **tiny_gemmas.lora_targets(name))
    else:
        fine_tunes.plain_adapter(folder, adapter)
    if name in ("qwen2_5_vl", "awq experts"):
        folder, _ = fine_tunes.awq(folder, tmp_path)
    flags = [*FLAGS, "--served-model-name=base", f"--lora-modules=tuned={adapter}"]

    def asks(server):
        return [
            partial(server.chat, q, model=model, max_tokens=24, n=2)
            for q in QUESTIONS
            for model in ("base", "tuned")
        ]

    with serving_forked(folder, *flags) as server:
        expected = [ask() for ask in asks(server)]
    with serving_forked(folder, *flags, f"--tensor-parallel-size={ranks}") as server:
        answers = server.at_once(asks(server))
        for ours, theirs in zip(answers, expected, strict=True):
            assert ours.token_ids == theirs.token_ids
            assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)
        assert answers[0].logprobs != pytest.approx(answers[1].logprobs, abs=0.01)
        assert asks(server)[3]().choices == answers[3].choices

        followers = server.children()["decode"].children()
        assert len(followers) == ranks - 1
        followers[0].kill()
        refusal = server.post(QUESTIONS[0])
        assert (refusal.status_code, "decode pod is" in refusal.text) == (503, True)
        eventually(lambda: server.status_of("/healthz") == 503)
        assert "exited with status -9" in server.log or "a rank has failed" in server.log
    assert not psutil.wait_procs(followers, 30)[1]
