import asyncio
import contextlib
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import tectum
from tectum import AsyncClient, Client, Image, SamplingParams
from tectum.client import watch_state
from tectum.client.watch_state import SessionState
from tectum.v1 import inference_pb2 as api
from tectum.v1 import inference_pb2_grpc
from tests.support.media import encode, picture
from tests.support.server import eventually

GREEDY = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, logprobs=2)
FRAME = encode(picture(0))


@pytest.fixture(scope="module")
def client(tiny_server):
    with Client(tiny_server.address) as client:
        yield client


def as_one_request(client, pictures, times):
    content = []
    for image, time in zip(pictures, times, strict=True):
        content += [f"Frame at {time:.1f} s:", Image(image, low_detail=True)]
    return client.chat([{"role": "user", "content": [*content, "What now?"]}], GREEDY).outputs[0]


def sessions(server):
    return [session for pod in server.status() for session in pod.sessions]


def test_frames_in_any_form_give_the_answer_of_an_ordinary_request(client, tmp_path):
    pictures = [picture(seed) for seed in range(4)]
    pictures[0].save(path := tmp_path / "frame.png")
    sources = [path, encode(pictures[1]), pictures[2], np.asarray(pictures[3])]
    with client.watch(window_frames=8) as session:
        assert session.started.window_frames == 8
        events = [session.send(source, time=2 * n).result() for n, source in enumerate(sources)]
        still = session.send(pictures[3]).result()
        answer = session.ask("What now?", GREEDY)
        deltas = session.stream_ask("What now?", GREEDY)
        assert "".join(delta.text for delta in deltas) == deltas.answer().text == answer.text
    assert [(event.index, event.kept) for event in events] == [(n, True) for n in range(4)]
    assert (still.kept, still.reason, still.window_start) == (False, "still", 0)
    assert (answer.frames, answer.times) == ([0, 1, 2, 3], [0, 2, 4, 6])
    expected = as_one_request(client, pictures, answer.times)
    assert (answer.text, answer.logprobs) == (expected.text, expected.logprobs)
    assert (answer.usage.completion_tokens, answer.finish_reason) == (8, "length")
    assert answer.time_to_first_token > 0


def test_the_async_client_gives_the_same_answers(client, tiny_server):
    async def watch():
        async with AsyncClient(tiny_server.address) as client, client.watch() as session:
            assert (await (await session.send(picture(0), time=1))).kept
            streamed = [delta.text async for delta in session.stream_ask("What now?", GREEDY)]
            whole = await session.ask("What now?", GREEDY)
            standing = session.keep_asking("What now?", GREEDY, on_change=True)
            first = await anext(standing)
            await session.send(picture(1), time=2)
            await session.end()
            return "".join(streamed), whole, first, [answer async for answer in standing]

    streamed, whole, first, (last,) = asyncio.run(watch())
    assert streamed == whole.text == first.text == as_one_request(client, [picture(0)], [1]).text
    assert last.logprobs == as_one_request(client, [picture(0), picture(1)], [1, 2]).logprobs


def test_ending_answers_the_open_questions_and_the_last_change(client):
    with client.watch() as session:
        standing = session.keep_asking("What now?", GREEDY, on_change=True)
        for seed in range(5):
            session.send(picture(seed))
        asked = session.stream_ask("And?", GREEDY)
        session.end()
        with pytest.raises(tectum.InvalidRequest, match="has ended"):
            session.send(FRAME)
    assert list(standing)[-1].frames[-1] == asked.answer().frames[-1] == 4


def test_a_refusal_has_its_type_and_only_that_of_the_start_ends_the_session(client):
    with pytest.raises(tectum.NotFound), client.watch(model="another"):
        pass
    with client.watch() as session:
        with pytest.raises(tectum.InvalidRequest, match="URL"):
            session.send("data:image/png;base64,AAAA")
        assert isinstance(session.send(b"no image").exception(), tectum.InvalidRequest)
        assert session.send(FRAME).result().index == 1
        with pytest.raises(tectum.InvalidRequest, match="top_p"):
            session.ask("What?", SamplingParams(top_p=7))
        with pytest.raises(tectum.InvalidRequest, match="top_p"):
            next(session.keep_asking("What?", SamplingParams(top_p=7), every=1))
        with pytest.raises(tectum.InvalidRequest, match="every or on_change"):
            session.keep_asking("What?")
        assert session.ask("What?", GREEDY).frames == [1]


def test_leaving_a_loop_frees_the_question_and_leaving_the_block_the_session(client, tiny_server):
    with client.watch() as session:
        session.send(FRAME)
        for _ in session.keep_asking("What?", GREEDY, every=1):
            assert [status.questions for status in sessions(tiny_server)] == [1]
            break
        eventually(lambda: [status.questions for status in sessions(tiny_server)] == [0])
        standing = session.keep_asking("What?", GREEDY, on_change=True)
        next(standing)
    assert list(standing) == []
    eventually(lambda: not sessions(tiny_server))
    tiny_server.wait_until_nothing_is_held()


class ScriptedGateway(inference_pb2_grpc.InferenceServiceServicer):
    """For what a real gateway does only under load or when it fails. It serves one session."""

    def __init__(self):
        self._replies = queue.Queue()
        self._has_call = threading.Event()

    def Watch(self, requests, context):
        next(requests)
        self._requests = requests
        self._has_call.set()
        context.add_callback(lambda: self._replies.put(grpc.StatusCode.CANCELLED))
        yield api.WatchResponse(started={"session_id": "scripted"})
        while isinstance(reply := self._replies.get(), api.WatchResponse):
            yield reply
        context.abort(reply, "as scripted")

    def read(self):
        self._has_call.wait()
        return next(self._requests)

    def say(self, **event):
        self._replies.put(api.WatchResponse(**event))

    def fail(self):
        self._replies.put(grpc.StatusCode.UNAVAILABLE)


@contextlib.contextmanager
def listening(servicer):
    server = grpc.server(ThreadPoolExecutor(2), options=[("grpc.max_receive_message_length", -1)])
    if servicer:
        inference_pb2_grpc.add_InferenceServiceServicer_to_server(servicer, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(0).wait()


@pytest.fixture
def gateway():
    with listening(gateway := ScriptedGateway()) as gateway.address:
        yield gateway


def test_a_gateway_of_an_older_release_is_named_as_such():
    with (
        listening(None) as address,
        Client(address) as client,
        pytest.raises(tectum.NotFound, match="older release"),
        client.watch(),
    ):
        pass


def test_errors_that_end_nothing_are_reported_and_the_question_stands(gateway):
    errors = []
    with Client(gateway.address) as client, client.watch(on_error=errors.append) as session:
        standing = session.keep_asking("What?", every=1)
        id = gateway.read().ask.id
        gateway.say(error={"code": "RESOURCE_EXHAUSTED", "id": id, "will_retry": True})
        gateway.say(error={"code": "INVALID_ARGUMENT"})
        gateway.say(answer={"id": id, "text": "A cat."})
        assert next(standing).text == "A cat."
    assert list(map(type, errors)) == [tectum.Overloaded, tectum.InvalidRequest]


def test_unread_answers_are_bounded_and_the_log_says_so(gateway, caplog):
    with Client(gateway.address) as client, client.watch() as session:
        standing = session.keep_asking("What?", every=1)
        id = gateway.read().ask.id
        for number in range(watch_state.MAX_UNREAD_ANSWERS + 10):
            gateway.say(answer={"id": id, "text": str(number)})
        session.send(FRAME).cancel()  # Its event must not trouble the reader.
        gateway.say(frame={"index": 0})
        after_the_answers = session.send(FRAME)
        gateway.say(frame={"index": 1})
        after_the_answers.result()
        assert next(standing).text == "10"
    assert caplog.text.count("the oldest are dropped") == 1


def test_frames_do_not_pile_up_before_a_gateway_that_reads_none(gateway):
    with Client(gateway.address, timeout=1) as client, client.watch() as session:
        frames = (session.send(bytes(2**20)) for _ in range(200))
        with pytest.raises(TimeoutError, match="room for a frame"):
            list(frames)


def test_the_timeout_cancels_a_question_but_ends_no_session_or_standing_question(gateway):
    with Client(gateway.address, timeout=1) as client, client.watch() as session:
        standing = session.keep_asking("What?", every=1)
        asked = session.stream_ask("And?")
        standing_id, id = gateway.read().ask.id, gateway.read().ask.id
        with pytest.raises(TimeoutError, match="timeout of 1 s"):
            asked.answer()
        assert gateway.read().cancel.id == id
        gateway.say(answer={"id": standing_id, "text": "A cat."})
        assert next(standing).text == "A cat."


def test_when_the_call_fails_every_waiter_gets_the_error(gateway):
    with Client(gateway.address) as client, client.watch() as session:
        frame, asked = session.send(FRAME), session.stream_ask("What?")
        standing = session.keep_asking("What?", on_change=True)
        waits = [frame.result, asked.answer, lambda: next(standing), session.end]
        with ThreadPoolExecutor(len(waits)) as threads:
            waiters = [threads.submit(wait) for wait in waits]
            gateway.fail()
        assert {type(waiter.exception()) for waiter in waiters} == {tectum.Unavailable}
        with pytest.raises(tectum.Unavailable, match="as scripted"):
            session.send(FRAME)


def test_cancelling_a_task_or_leaving_an_async_loop_cancels_the_question(gateway):
    async def watch():
        async with AsyncClient(gateway.address) as client, client.watch() as session:
            task = asyncio.create_task(session.ask("What?"))
            id = (await asyncio.to_thread(gateway.read)).ask.id
            task.cancel()
            assert (await asyncio.to_thread(gateway.read)).cancel.id == id

            deltas = session.stream_ask("What?")
            id = (await asyncio.to_thread(gateway.read)).ask.id
            gateway.say(delta={"id": id, "text": "A"})
            async for _ in deltas:
                break
            assert (await asyncio.to_thread(gateway.read)).cancel.id == id

    asyncio.run(watch())


@pytest.mark.parametrize("ending", ["the call fails", "the client is closed"])
def test_every_async_waiter_gets_an_error_even_in_the_middle_of_a_write(gateway, ending):
    async def watch():
        async with AsyncClient(gateway.address) as client, client.watch() as session:

            async def send_for_ever():
                while True:
                    await session.send(bytes(2**22))

            standing = session.keep_asking("What?", on_change=True)
            waits = [await session.send(FRAME), session.ask("What?"), anext(standing)]
            waiters = asyncio.gather(*waits, send_for_ever(), return_exceptions=True)
            for _ in range(4):
                await asyncio.to_thread(gateway.read)
            if ending == "the call fails":
                gateway.fail()
            else:
                await client.close()
            return await waiters

    expected = tectum.Unavailable if ending == "the call fails" else tectum.RequestError
    assert [type(error) for error in asyncio.run(watch())] == [expected] * 4


@pytest.mark.parametrize(
    ("details", "expected"),
    [
        ("Internal error from Core", tectum.Unavailable),
        ("Failed grpc_call_start_batch in execute_batch", tectum.Unavailable),
        ("internal error while handling the request", tectum.RequestError),
    ],
)
def test_a_write_that_grpc_blames_on_itself_counts_as_a_lost_session(details, expected):
    state = SessionState({}, None, None, lambda: None)
    none = grpc.aio.Metadata()
    state.call_ended(grpc.aio.AioRpcError(grpc.StatusCode.INTERNAL, none, none, details))
    assert type(state.failure) is expected
