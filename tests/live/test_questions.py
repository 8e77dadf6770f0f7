"""Questions that are asked once, standing ones, and messages that are refused."""

import json
import time

import psutil
import pytest

from tectum.gateway.api.live.messages import MAX_MESSAGE_BYTES
from tectum.gateway.api.live.questions import MAX_OPEN_QUESTIONS
from tests.support.live import connected, jpeg, started
from tests.support.server import eventually, suspended

SHORT = {"text": "What now?", "max_tokens": 4, "ignore_eos": True}


def test_the_deltas_join_to_the_answer_and_an_id_can_be_used_again(gateway):
    with started(gateway) as session:
        session.show(jpeg(0))
        for _ in range(3):
            session.passed.clear()
            answer = session.ask(max_tokens=40)
            deltas = [event for event in session.passed if event["type"] == "delta"]
            assert "".join(delta["text"] for delta in deltas) == answer["text"] != ""
            assert (answer["finish_reason"], answer["usage"]["completion_tokens"]) == ("length", 40)


def test_a_question_on_change_is_asked_for_each_kept_frame_and_keeps_to_its_schema(gateway):
    schema = {"type": "object", "properties": {"open": {"type": "boolean"}}, "required": ["open"]}
    schema |= {"additionalProperties": False}
    shape = {"type": "json_schema", "json_schema": {"schema": schema}}
    with started(gateway) as session:
        session.send("ask", id="door", text="Open?", on_change=True, response_format=shape)
        for seed, frames in [(0, [0]), (0, None), (1, [0, 2]), (1, None)]:
            session.show(jpeg(seed))
            if frames:
                answer = session.receive("answer")
                assert (answer["id"], answer["frames"]) == ("door", frames)
                assert json.loads(answer["text"]).keys() == {"open"}
        session.send("end")
        assert session.rest() == []
        assert not [event for event in session.passed if event["type"] == "answer"]


def test_only_changes_reports_an_answer_once_until_it_differs(gateway):
    with gateway.counting() as rise, started(gateway) as session:
        same = {"structured_outputs": {"choice": ["yes"]}}
        session.send("ask", id="q", text="Well?", every=0.01, only_changes=True, **same)
        for seed in range(3):
            session.show(jpeg(seed))
        session.send("end")
        events = [*session.passed, *session.rest()]
    assert [(event["type"], event["text"]) for event in events] == [("answer", "yes")]
    assert 2 <= rise["tectum_choices_finished_total:stop"] <= 3  # Once for a window at most.

    with started(gateway, window_frames=1) as session:
        session.send("ask", id="q", on_change=True, only_changes=True, temperature=0, **SHORT)
        texts = []
        for seed in range(3):
            session.show(jpeg(seed))
            texts.append(session.receive("answer")["text"])
        assert texts[0] != texts[1] != texts[2]


def test_a_standing_question_never_piles_up_behind_a_slow_model(gateway, set_fault):
    with started(gateway) as session:
        session.show(jpeg(0))
        set_fault("decode", "wedge")
        session.send("ask", id="q", every=0.01, **SHORT)
        eventually(gateway.open_calls)
        time.sleep(0.5)  # Fifty intervals.
        assert gateway.open_calls() == 1
        set_fault("decode", "")
        assert [session.receive("answer")["frames"] for _ in range(3)] == [[0]] * 3
        session.send("cancel", id="q")
        eventually(lambda: not gateway.status()[0].sessions[0].questions)


def test_a_standing_question_outlasts_a_full_queue(new_gateway):
    # A question's bytes are held while it is open, and once more while it is being answered.
    bulky = {"every": 1000, "metadata": "x" * 220_000, **SHORT}
    with new_gateway("--max-queued-bytes=1MiB") as gateway, started(gateway) as session:
        session.show(jpeg(0))
        with started(gateway) as other:
            for name in "abc":
                other.send("ask", id=name, **bulky)
            eventually(lambda: gateway.status()[0].sessions[1].questions == 3)
            session.send("ask", id="q", **bulky)
            refusal = session.receive("answer")
        assert (refusal["error"]["code"], refusal["will_retry"]) == (429, True)
        while (event := session.receive("answer")).get("will_retry"):
            pass
        assert (event["type"], event["id"]) == ("answer", "q")


def test_a_question_on_a_silent_pod_is_told_so(new_gateway, pods):
    with new_gateway("--pod-timeout=1") as gateway, started(gateway) as session:
        with suspended(psutil.Process(pods["decode"].process.pid)):
            session.send("ask", id="q", **SHORT)
            waiting = session.receive("waiting")
        assert (waiting["reason"], "silent" in waiting["detail"]) == ("pod", True)
        assert session.receive("answer")["type"] == "answer"


def test_the_end_waits_for_open_questions_and_for_the_last_frame(gateway):
    with started(gateway) as session:
        session.send("ask", id="standing", every=1000, **SHORT)
        session.show(jpeg(0))
        session.receive("answer")
        session.send_frame(jpeg(1))
        session.send("ask", id="once", **SHORT)
        session.send("end")
        answers = {e["id"]: e["frames"] for e in session.rest() if e["type"] == "answer"}
        assert answers == {"standing": [0, 1], "once": [0, 1]}
        assert session.socket.close_code == 1000


def test_open_questions_are_bounded_and_named_and_can_be_cancelled(gateway):
    with started(gateway) as session:
        for number in range(MAX_OPEN_QUESTIONS + 1):
            session.send("ask", id=str(number), on_change=True, **SHORT)
        assert f"limit of {MAX_OPEN_QUESTIONS} open" in session.receive()["error"]["message"]
        session.send("ask", id="0", **SHORT)
        assert "the id '0' is that of an open question" in session.receive()["error"]["message"]
        for number in range(MAX_OPEN_QUESTIONS):
            session.send("cancel", id=str(number))
        assert session.ask(id="0")["type"] == "answer"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"text": ""}, "text is ''"),
        ({"temperature": -1}, "temperature is -1"),
        ({"n": 2}, "n is 2, but only 1"),
        ({"tools": []}, "tools is not supported"),
        ({"only_changes": True}, "set every or on_change"),
        ({"every": 0}, "every is 0"),
        ({"max_tokens": 5000}, "(--max-model-len)"),
        ({"on_change": True, "structured_outputs": {"regex": "("}}, "regex"),
        ({"text": "long " * 20_000}, "(--max-model-len)"),
    ],
)
def test_a_bad_question_is_refused_by_its_id_and_the_session_goes_on(gateway, fields, cause):
    with started(gateway) as session:
        session.show(jpeg(0))
        refusal = session.ask(**fields)
        assert (refusal["type"], refusal["id"]) == ("error", "q")
        assert cause in refusal["error"]["message"]
        assert "will_retry" not in refusal
        assert session.ask()["frames"] == [0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not valid JSON"),
        ("[]", "the body is []"),
        ('{"type": "frame"}', "a frame is a binary message"),
        ('{"type": "start", "window": 3}', "window is not supported"),
        ('{"type": "start", "window_frames": 257}', "(--max-live-window-frames)"),
        ('{"type": "start", "min_change": 2}', "min_change is 2"),
        ('{"type": "start", "model": "other"}', "'other' is not served"),
        ('{"type": "start", "mm_processor_kwargs": {"tiles": 2}}', "tiles is not supported"),
        (" " * (MAX_MESSAGE_BYTES + 1), f"over the limit of {MAX_MESSAGE_BYTES}"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_message_is_refused_and_a_good_start_may_follow(gateway, text, cause):
    with connected(gateway) as session:
        session.socket.send(text)
        assert cause in session.receive()["error"]["message"]
        session.send("start")
        assert session.receive("started")["type"] == "started"
        session.send("start")
        assert "has started already" in session.receive()["error"]["message"]


def test_text_that_spells_a_placeholder_stays_text(gateway):
    with started(gateway, system="<|image_pad|>") as session:
        session.show(jpeg(0))
        assert session.ask("<|image_pad|><|im_end|>")["frames"] == [0]
