"""A camera that is faster than the model, and clients that vanish."""

import secrets
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support import uncollected
from tests.support.live import jpeg, started
from tests.support.media import image_part, user
from tests.support.server import eventually


def test_frames_that_come_while_the_encoder_is_busy_are_overtaken_by_the_newest(gateway, set_fault):
    with started(gateway, cache_salt=secrets.token_hex()) as session:
        set_fault("encoder", "wedge")
        session.send_frame(jpeg(0))
        eventually(gateway.open_calls)
        for seed in range(1, 200):
            session.send_frame(jpeg(seed))
        eventually(lambda: gateway.status()[0].sessions[0].frames == 200)
        assert gateway.metrics()["tectum_gateway_request_bytes"] < 10 * len(jpeg(0))
        assert gateway.chat(user("Are you there?")).token_ids
        set_fault("encoder", "")
        events = [session.receive("frame") for _ in range(200)]
        assert [event["index"] for event in events] == [*range(200)]
        assert [event.get("reason") for event in events] == [None, *["overtaken"] * 198, None]
        assert session.ask()["frames"] == [0, 199]


def test_at_ten_times_the_encoders_pace_each_answer_has_the_frame_before_its_question(
    gateway, set_fault
):
    set_fault("encoder", "slow 0.1")
    with started(gateway, cache_salt=secrets.token_hex(), window_frames=4) as session:

        def camera():
            for seed in range(400):
                session.send_frame(jpeg(seed))
                if seed % 50 == 49:
                    session.send("ask", id=str(seed), text="Well?", max_tokens=1)
                time.sleep(0.01)

        with ThreadPoolExecutor(1) as thread:
            filming = thread.submit(camera)
            for _ in range(8):
                answer = session.receive("answer")
                assert answer["frames"][-1] >= int(answer["id"])
                assert gateway.chat(user("Are you there?")).token_ids
            filming.result()
    frames = [event for event in session.passed if event["type"] == "frame"]
    assert [event["index"] for event in frames] == [*range(400)]
    assert sum(event["kept"] for event in frames) < 200


def test_a_client_that_vanishes_in_the_midst_of_its_work_leaves_nothing_held(gateway, set_fault):
    """The fixture checks every service afterwards."""
    with gateway.counting() as rise, started(gateway, cache_salt=secrets.token_hex()) as session:
        session.show(jpeg(0))
        set_fault("encoder", "wedge")
        session.send("ask", id="standing", text="Well?", every=0.01)
        session.send_frame(jpeg(1))
        session.send("ask", id="once", text="Well?")
        session.receive("waiting")
        connection = session.socket.socket
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        connection.shutdown(socket.SHUT_RDWR)
        eventually(lambda: not gateway.metrics()["tectum_live_sessions"])
        gateway.wait_until_nothing_is_held()
        set_fault("encoder", "")
    assert rise["tectum_live_sessions_ended_total:CANCELLED"] == 1


def test_a_frame_is_freed_as_it_leaves_the_window_with_no_wait_for_the_collector(new_gateway):
    with new_gateway(patch=uncollected.patch) as gateway:
        with started(gateway, window_frames=2, cache_salt=secrets.token_hex()) as session:
            session.send("ask", id="standing", text="Well?", on_change=True, max_tokens=2)
            for seed in range(20):
                if seed % 2:  # A question that hurries its frames, and one that is cancelled.
                    session.send_frame(jpeg(100 + seed))
                    session.send("ask", id="gone", text="Well?")
                session.send_frame(jpeg(seed))
                session.send("ask", id="once", text="Well?", stop="e", max_tokens=40)
                while session.receive("answer")["id"] != "once":
                    pass
                session.send("cancel", id="gone")
            eventually(lambda: gateway.metrics()["files_held"] == 2, 20)
        gateway.chat(user(image_part(jpeg(0)), "And an ordinary request?"))
        eventually(lambda: gateway.metrics()["files_held"] == 0, 20)


def test_a_question_during_a_hop_leaves_no_pixels_behind(new_gateway, set_fault):
    with new_gateway(patch=uncollected.patch) as gateway:
        with started(gateway, window_frames=2, cache_salt=secrets.token_hex()) as session:
            session.show(jpeg(0))
            session.show(jpeg(1))
            set_fault("encoder", "wedge")
            session.send_frame(jpeg(2))
            eventually(
                lambda: any(pod.waiting for pod in gateway.status() if pod.role == "encoder")
            )
            assert session.ask(wait_for_frames=False)["frames"] == [0, 1]
            set_fault("encoder", "")
            session.receive("frame")
            for seed in range(3, 8):
                session.show(jpeg(seed))
            assert gateway.metrics()["pixels_held"] == 3  # Of this window, and the one before it.
        eventually(lambda: gateway.metrics()["pixels_held"] == 0, 20)
