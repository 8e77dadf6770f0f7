"""What `Watch` does on its own. The Python clients' tests cover its ordinary use."""

import grpc
import pytest

from tectum.gateway.api.live.messages import MAX_MESSAGE_BYTES
from tectum.v1 import inference_pb2 as api
from tests.support.live import jpeg, started

SAMPLING = {"max_tokens": 8, "temperature": 0, "ignore_eos": True, "logprobs": 3}
START = api.WatchRequest(start={"system": "Be brief."})
FRAME = api.WatchRequest(frame={"data": jpeg(0), "time": 2})
ASK = api.WatchRequest(ask={"id": "q", "text": "What now?", "sampling": SAMPLING})


def events_for(gateway, *messages):
    watch = gateway.channel.stream_stream(
        "/tectum.v1.InferenceService/Watch", response_deserializer=api.WatchResponse.FromString
    )
    return [*watch(m if isinstance(m, bytes) else m.SerializeToString() for m in messages)]


def test_grpc_and_the_websocket_give_the_same_answer(gateway):
    opened, frame, *_, last = events_for(gateway, START, FRAME, ASK)
    assert (opened.started.window_frames, frame.frame.kept) == (16, True)
    with started(gateway, system="Be brief.") as session:
        session.show(jpeg(0), time=2)
        expected = session.ask()
    assert (last.answer.text, last.answer.frames, last.answer.times) == (expected["text"], [0], [2])
    logprobs = [entry["logprob"] for entry in expected["logprobs"]["content"]]
    assert [entry.chosen.logprob for entry in last.answer.logprobs] == logprobs
    assert last.answer.usage.prompt_tokens == expected["usage"]["prompt_tokens"]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (b"\xff\xff", "malformed"),
        (FRAME.SerializeToString()[:-5], "malformed"),
        (b"\x12" + b"\xff" * 9 + b"\x01", "malformed"),
        (b"", "set exactly one of"),
        (api.WatchRequest(frame={}), "empty"),
        (api.WatchRequest(frame={"pixels": {"width": 2, "height": 2, "rgb": b"1"}}), "2x2 RGB"),
        (api.WatchRequest(frame={"data": jpeg(0), "time": float("nan")}), "time is nan"),
        (api.WatchRequest(ask={"text": "x" * MAX_MESSAGE_BYTES}), "for anything but a frame"),
        (api.WatchRequest(ask={"text": "Hi", "sampling": {"prompt_logprobs": 1}}), "not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_message_gets_an_error_event_and_the_call_goes_on(gateway, message, cause):
    events = events_for(gateway, START, message, ASK)
    (error,) = [event.error for event in events if event.HasField("error")]
    assert error.code == "INVALID_ARGUMENT"
    assert cause in error.message
    assert events[-1].answer.id == "q"


def test_an_error_that_ends_the_session_is_the_calls_status(new_gateway):
    with new_gateway("--max-live-sessions=0") as gateway, pytest.raises(grpc.RpcError) as refusal:
        events_for(gateway, START)
    assert refusal.value.details() == "live sessions are turned off (--max-live-sessions)"
