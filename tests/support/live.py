"""A live session over the WebSocket, and the ordinary request that the docs say it stands for."""

import json
from contextlib import contextmanager

from websockets.sync.client import connect

from tests.support.media import data_url, encode, picture

GREEDY = {
    "max_tokens": 8,
    "temperature": 0,
    "ignore_eos": True,
    "logprobs": True,
    "top_logprobs": 3,
}


def jpeg(seed, size=(96, 64)):
    return encode(picture(seed, size), "JPEG")


class Session:
    def __init__(self, socket):
        self.socket = socket
        self.files = []  # By the index of the frame.
        self.passed = []  # The events that came before those that were waited for.

    def send(self, type, **fields):
        self.socket.send(json.dumps({"type": type, **fields}))

    def send_frame(self, file, **about):
        if about:
            self.send("next_frame", **about)
        self.files.append(file)
        self.socket.send(file)

    def receive(self, *types):
        """The next event of one of these types, or an error."""
        while (event := json.loads(self.socket.recv(timeout=120)))["type"] not in (*types, "error"):
            self.passed.append(event)
        return event

    def show(self, file, **about):
        self.send_frame(file, **about)
        return self.receive("frame")

    def ask(self, text="What now?", **fields):
        self.send("ask", **{"id": "q", "text": text, **GREEDY, **fields})
        return self.receive("answer")

    def rest(self):
        """Every event until the gateway closes the session."""
        return [json.loads(text) for text in self.socket]

    def as_message(self, answer, text, detail):
        content = []
        for index, time in zip(answer["frames"], answer["times"], strict=True):
            image = {"url": data_url(self.files[index], "image/jpeg"), "detail": detail}
            content.append({"type": "text", "text": f"Frame at {time:.1f} s:"})
            content.append({"type": "image_url", "image_url": image})
        return {"role": "user", "content": [*content, {"type": "text", "text": text}]}


@contextmanager
def connected(server, path="/v1/live", **options):
    url = f"ws://127.0.0.1:{server.port}{path}"
    with connect(url, proxy=None, max_queue=None, max_size=None, **options) as socket:
        yield Session(socket)


@contextmanager
def started(server, options=None, **fields):
    with connected(server, **options or {}) as session:
        session.send("start", **fields)
        session.start = session.receive("started")
        assert session.start["type"] == "started", session.start
        yield session


def assert_is_the_ordinary_answer(
    server, session, answer, *before, text="What now?", detail="low", **options
):
    """Bit for bit, against a request that shares no cache with the session."""
    assert answer["type"] == "answer", answer
    ordinary = server.chat(*before, session.as_message(answer, text, detail), **options)
    assert answer["logprobs"] == ordinary.choices[0]["logprobs"]
    assert (answer["text"], answer["token_ids"]) == (ordinary.text, ordinary.token_ids)
    assert answer["usage"]["prompt_tokens"] == len(ordinary.prompt_token_ids)
    assert ordinary.cached_tokens == 0


def uncached_tokens(answer):
    usage = answer["usage"]
    return usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
