"""What becomes of each frame, and what the window holds."""

import secrets

import pytest

from tests.support.live import assert_is_the_ordinary_answer, connected, jpeg, started
from tests.support.media import encode, picture
from tests.support.noisy_camera import EVENTS, played, recording


def test_a_noisy_camera_sends_the_encoder_a_fifth_of_its_frames_at_most_and_every_event(
    gateway, pods
):
    frames = [encode(image, "JPEG") for image in played(recording())]
    assert sum(len(event.frames) for event in EVENTS) == len(frames) / 10
    assert min(event.area for event in EVENTS) == 0.005
    with pods["encoder"].counting() as rise, started(gateway, window_frames=4) as session:
        events = [session.show(frame) for frame in frames]
    kept = [event["index"] for event in events if event["kept"]]
    assert {event["reason"] for event in events if not event["kept"]} == {"still"}
    assert rise["tectum_encoder_units_total:miss"] == len(kept) <= len(frames) / 5
    for event in EVENTS:  # Its coming and its going.
        assert {event.frames.start, event.frames.stop} <= {*kept}


def test_a_still_frame_is_kept_only_on_request(gateway):
    with started(gateway) as session:
        assert session.start["window_frames"] == 16
        events = [session.show(jpeg(0)), session.show(jpeg(0)), session.show(jpeg(0), keep=True)]
        assert [(e["kept"], e["change"]) for e in events] == [(True, 1), (False, 0), (True, 0)]
        assert session.ask()["frames"] == [0, 2]
    with started(gateway, min_change=0, window_frames=2) as session:
        assert all(session.show(jpeg(0))["kept"] for _ in range(5))
        assert_is_the_ordinary_answer(gateway, session, session.ask())


def test_the_clock_starts_at_the_first_frame_and_runs_on_from_a_given_time(gateway):
    with started(gateway, min_change=0) as session:
        assert session.show(jpeg(0))["time"] == 0
        assert session.show(jpeg(0), time=3600.26)["time"] == 3600.3
        assert 3600.3 <= session.show(jpeg(0))["time"] < 4000


def test_a_question_takes_in_the_frame_before_it_unless_it_will_not_wait(gateway, set_fault):
    with started(gateway, cache_salt=secrets.token_hex()) as session:
        session.show(jpeg(0))
        set_fault("encoder", "wedge")
        session.send_frame(jpeg(1))
        session.send("ask", id="now", text="Well?", max_tokens=1, wait_for_frames=False)
        assert session.receive("answer")["frames"] == [0]

        session.send_frame(jpeg(2))
        session.send("ask", id="later", text="Well?", max_tokens=1)
        waiting = session.receive("waiting")
        assert (waiting["id"], waiting["reason"]) == ("later", "tower")
        set_fault("encoder", "")
        assert session.receive("answer")["frames"] == [0, 1, 2]


def test_a_window_that_would_fill_the_context_hops_early(gateway):
    large = {"mm_processor_kwargs": {"max_pixels": 336**2}}  # 144 tokens, of the context's 1,024.
    with started(gateway, window_frames=16, **large) as session:
        starts = [session.show(jpeg(seed, (336, 336)))["window_start"] for seed in range(8)]
        assert 0 < starts[-1] < 7
        answer = session.ask(max_tokens=200)
        assert answer["frames"] == [*range(starts[-1], 8)]
        assert_is_the_ordinary_answer(
            gateway, session, answer, detail="auto", max_tokens=200, **large
        )


def test_processor_kwargs_take_the_place_of_low_detail(gateway):
    kwargs = {"max_pixels": 700 * 700}
    with started(gateway, mm_processor_kwargs=kwargs) as session:
        session.show(jpeg(0, (1000, 500)))
        answer = session.ask()
    assert_is_the_ordinary_answer(
        gateway, session, answer, detail="auto", mm_processor_kwargs=kwargs
    )


@pytest.mark.parametrize(
    ("file", "about", "cause"),
    [
        (b"not a picture", {}, "image"),
        (b"", {}, "empty"),
        (bytes(2**20 + 1), {}, "1048577 bytes, over the limit of 1048576 (--max-live-frame-bytes)"),
        (jpeg(1), {"time": -1}, "time is -1.0, and must be from 0"),
        (encode(picture(1), "TIFF", save_all=True, append_images=[picture(2)]), {}, "2 pages"),
        (jpeg(1, (1500, 1500)), {}, "(--max-model-len)"),
    ],
    ids=["garbage", "empty", "large", "time", "pages", "context"],
)
def test_a_bad_frame_is_refused_by_its_index_and_the_window_stays(gateway, file, about, cause):
    with started(gateway, mm_processor_kwargs={"max_pixels": 1500**2}) as session:
        session.show(jpeg(0))
        refusal = session.show(file, **about)
        assert (refusal["type"], refusal["index"]) == ("error", 1)
        assert cause in refusal["error"]["message"]
        assert session.show(jpeg(2))["index"] == 2
        assert session.ask()["frames"] == [0, 2]


def test_a_frame_before_the_start_is_refused_and_the_session_can_still_start(gateway):
    with connected(gateway) as session:
        assert "send a start message first" in session.show(jpeg(0))["error"]["message"]
        session.send("start")
        assert session.show(jpeg(0))["index"] == 0
