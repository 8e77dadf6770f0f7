"""A session's answer is that of one ordinary request, bit for bit, in every kind of cache."""

import secrets

import pytest

from tests.support import faulty
from tests.support.forked import serving_forked
from tests.support.live import (
    GREEDY,
    assert_is_the_ordinary_answer,
    jpeg,
    started,
    uncached_tokens,
)
from tests.support.published import SHARED_CHECKPOINTS
from tests.support.two_pods import serving_two_pods

SYSTEM = {"role": "system", "content": "You watch a door."}
# Full attention, recurrent state, sliding windows in which an image attends both ways, and
# cross-attention.
FAMILIES = ["smolvlm", "qwen3_5", "gemma4", "mllama"]


@pytest.fixture(scope="module", params=FAMILIES)
def gateway(request, tiny, tiny_vlm, tmp_path_factory):
    folder = tiny_vlm if request.param == "smolvlm" else tiny(request.param)
    with serving_two_pods(folder, tmp_path_factory.mktemp("fault") / "fault") as gateway:
        yield gateway


def test_the_answer_is_exact_as_the_window_moves_and_costs_only_the_question(gateway):
    with started(gateway, window_frames=4, system=SYSTEM["content"]) as session:
        empty = session.ask()
        assert empty["frames"] == []
        assert_is_the_ordinary_answer(gateway, session, empty, SYSTEM)
        for index, first in enumerate([0, 0, 0, 0, 2, 2, 4]):
            assert session.show(jpeg(index), time=1.5 * index)["window_start"] == first
            with gateway.encoder.counting() as rise:
                answer = session.ask()
            assert answer["frames"] == [*range(first, index + 1)]
            assert answer["times"] == [1.5 * frame for frame in answer["frames"]]
            assert rise["tectum_encoder_units_total:miss"] == 0
            # All of a prompt without frames, and a block in which the last frame ends.
            assert uncached_tokens(answer) < empty["usage"]["prompt_tokens"] + 16
            assert_is_the_ordinary_answer(gateway, session, answer, SYSTEM)


def test_each_frame_is_encoded_once_however_often_the_window_hops(gateway):
    with (
        gateway.encoder.counting() as rise,
        started(gateway, window_frames=4, cache_salt=secrets.token_hex()) as session,
    ):
        for index in range(10):
            assert session.show(jpeg(index))["kept"]
    assert rise["tectum_encoder_units_total:miss"] == 10


def test_the_answer_is_exact_when_its_decode_pod_is_killed_and_afterwards(gateway):
    with started(gateway, window_frames=4) as session:
        for index in range(6):
            session.show(jpeg(20 + index))
        faulty.set_fault(gateway.fault, "slow 0.05")  # Or the answer may end before the kill.
        session.send("ask", id="q", text="What now?", **GREEDY | {"max_tokens": 200})
        session.receive("delta")
        (busy,) = [p for p in gateway.status() if p.address in gateway.decoders and p.load]
        gateway.decoders.pop(busy.address).process.kill()
        faulty.set_fault(gateway.fault, "")
        assert_is_the_ordinary_answer(gateway, session, session.receive("answer"), max_tokens=200)
        assert gateway.metrics()["tectum_failovers_total"] == 1

        assert session.show(jpeg(30))["kept"]
        assert_is_the_ordinary_answer(gateway, session, session.ask())


@pytest.mark.parametrize(
    ("family", "published"),
    [("qwen3_5", "Qwen3.5-0.8B"), ("gemma4", "gemma-4-26B-A4B-it"), ("gemma4", None)],
)
def test_a_question_goes_on_from_the_very_end_of_the_last_frame(tiny, family, published):
    # A real tokenizer's few tokens after the frame do not fill a block, and here neither do ours.
    flags = ["--block-size=128"]
    if published:
        if not SHARED_CHECKPOINTS.exists():
            pytest.skip("../shared has the published chat templates")
        flags.append(f"--chat-template={SHARED_CHECKPOINTS / published / 'chat_template.jinja'}")
    with serving_forked(tiny(family), *flags) as server, started(server) as session:
        for index in range(3):
            session.show(jpeg(index))
        assert server.metrics()["tectum_state_snapshots"] == (3 if family == "qwen3_5" else 0)
        with server.counting() as rise:
            answer = session.ask()
        assert (
            rise["tectum_encoder_units_total:hit"] == rise["tectum_encoder_units_total:miss"] == 0
        )
        assert_is_the_ordinary_answer(server, session, answer)
