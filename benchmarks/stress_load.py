"""The two loads of `make stress`. Each builds its requests first, and then sends them together."""

import contextlib
import json
import multiprocessing
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

import grpc
import httpx
import psutil

from tectum.v1.inference_pb2_grpc import InferenceServiceStub
from tests.stress import clients, inputs
from tests.stress.clients import CHAT, COMPLETIONS
from tests.stress.fuzzing import fuzzed
from tests.support.media import image_part, user
from tests.support.server import suspended

KEY = "careless"
ORDINARY_SECONDS = int(os.getenv("ORDINARY_SECONDS", "60"))
FUZZ_SEEDS = int(os.getenv("FUZZ_SEEDS", "900"))
# The niceness of what would run on other machines: the clients, and the gateways that are harmed.
# At this one, all of them together weigh about as much as one thread of a service.
ELSEWHERE = 15
# The tiny model's own budget is 64 tokens an image. This is the published models' largest.
FULL_SIZE = {"mm_processor_kwargs": {"max_pixels": 2**24}}

Addresses = dict[str, tuple[int, int, int]]  # Each service's two ports, and its process id.
Case = Callable[[], object]


class LoadTarget:
    def __init__(self, port: int, grpc_port: int, pid: int) -> None:
        self.port = port
        self.process = psutil.Process(pid)
        self.address = f"127.0.0.1:{grpc_port}"
        self.http = httpx.Client(
            base_url=f"http://127.0.0.1:{port}",
            headers=clients.bearer(KEY),
            timeout=1800,
            limits=httpx.Limits(max_connections=None, keepalive_expiry=1),
            trust_env=False,
        )

    @cached_property
    def stub(self) -> InferenceServiceStub:
        """It is made at first use, since a channel does not survive a fork."""
        return InferenceServiceStub(grpc.insecure_channel(self.address))

    def send(self, content: bytes, path: str, expected: Collection[int]) -> int:
        """It comes back after a 429, as a client should, so that every request is really served."""
        while True:
            ending = b""
            # Given one large value, httpx would copy the rest of it after every write.
            pieces = (content[start : start + 2**20] for start in range(0, len(content), 2**20))
            length = {"content-length": str(len(content))}
            with self.http.stream("POST", path, content=pieces, headers=length) as response:
                for data in response.iter_raw():
                    ending = (ending + data)[-600:]
            if response.status_code != 429 or 429 in expected:
                break
            time.sleep(int(response.headers["retry-after"]))
        assert response.status_code in expected, (response.status_code, ending)
        assert b"server_error" not in ending or 503 in expected, ending
        return response.status_code

    def case(
        self, bodies: Sequence[Any], expected: Collection[int] = (200,), path: str = CHAT
    ) -> Case:
        contents = [b if isinstance(b, bytes) else json.dumps(b).encode() for b in bodies]
        sends = [partial(self.send, content, path, expected) for content in contents]
        return lambda: dict(Counter(_together(sends)))


def ordinary_load(addresses: Addresses, has_begun: Any) -> None:
    """Sixteen chats, two users with photos of a megapixel, one with clips and one with a schema."""
    os.nice(ELSEWHERE)
    gateway = LoadTarget(*addresses["gateway"])
    users: list[Callable[[], Any]] = [
        *[lambda: inputs.chat(user(inputs.prose(2000)), max_tokens=200, stream=True)] * 16,
        *[lambda: inputs.photo(1152, 864, max_tokens=50, **FULL_SIZE)] * 2,
        lambda: inputs.video(64, max_tokens=50),
        lambda: inputs.wide_schema(10),
    ]
    for make_body in users:  # Whatever starts at first use does so before anything is measured.
        gateway.case([make_body()])()
    end = time.monotonic() + ORDINARY_SECONDS

    def keep_asking(make_body: Callable[[], Any]) -> None:
        while time.monotonic() < end:
            gateway.case([make_body()])()

    has_begun.set()
    _together([partial(keep_asking, make_body) for make_body in users])


def careless_load(addresses: Addresses, has_begun: Any) -> None:
    os.nice(ELSEWHERE)
    gateway = LoadTarget(*addresses["gateway"])
    stopping = LoadTarget(*addresses["gateway that stops"])
    orphan = LoadTarget(*addresses["gateway with no decode pod"])
    case = gateway.case
    pages = [image_part(inputs.jpeg(850, 1100, page)) for page in range(12)]
    half_size = {"mm_processor_kwargs": {"max_pixels": 2**17}}
    cases: dict[str, Case] = {
        "a recursive schema": case([inputs.recursive_schema()], [400]),
        "two schemas of 5,000 properties": case(
            [inputs.wide_schema() for _ in range(2)], [200, 400]
        ),
        "a PNG of 16384x16384": case([inputs.chat(user(image_part(inputs.flat_png(16384))))]),
        "four prompts of 10 MB": case([inputs.chat(user(inputs.prose(10**7)))] * 4, [400]),
        "four bodies of 253 MB": case([inputs.large_body(253 * 10**6)] * 4, [400]),
        # gRPC stops the event loop while it copies a message, so these go to the other gateway.
        "four gRPC messages of 253 MB": _large_messages(stopping),
        "500,000 messages": case([inputs.many_messages(500_000)], [400]),
        "100,000 messages": case([inputs.many_messages(100_000)], [400]),
        "20 MB of tool arguments": case([inputs.large_tool_arguments(5 * 10**6)], [400]),
        "four million tokens to detokenize": case(
            [{"tokens": [70] * 4 * 10**6}], path="/detokenize"
        ),
        "an echo with logprobs": case([inputs.echo_with_logprobs(13_000)], path=COMPLETIONS),
        "a beam search of 128": case([inputs.wide_beam_search(64)]),
        "a photo of 12 megapixels": case([inputs.photo(4032, 3024, **FULL_SIZE)]),
        "a video of 380 s": case([inputs.video(1520, **half_size)]),
        "256 choices": case([inputs.chat(n=256, max_tokens=200)]),
        "five calls of 256 prompts": case([inputs.many_prompts(32)] * 5, path=COMPLETIONS),
        "eight JPEGs of 100 megapixels": case([inputs.photo(12_000, 8400, n) for n in range(8)]),
        "sixteen photos": case([inputs.photo(1152, 864, n, **FULL_SIZE) for n in range(16)]),
        "14 documents of 12 pages": case(
            [inputs.chat(user(*pages), **half_size) for _ in range(14)]
        ),
        "1,280 slow uploads, and silent connections": partial(_slow_uploads, gateway),
        "1,024 descriptors, and then suspended": partial(_exhaust_and_suspend, stopping),
        "a decode pod that dies": partial(_kill_later, addresses["decode that dies"][2]),
        "3,000 gRPC calls": partial(_burst, gateway, ["OK", "RESOURCE_EXHAUSTED"]),
        "no decode pod": partial(_burst, orphan, ["UNAVAILABLE", "RESOURCE_EXHAUSTED"]),
        f"{FUZZ_SEEDS} fuzzed requests": partial(_fuzz, gateway, [*map(fuzzed, range(FUZZ_SEEDS))]),
    }
    began = time.monotonic()

    def run(name: str) -> None:
        try:
            outcome, has_passed = cases[name](), True
        except Exception as error:
            outcome, has_passed = f"FAILED: {error!r}"[:800], False
        print(f"{time.monotonic() - began:4.0f} s  {name}: {outcome}", flush=True)
        sys.exit(0 if has_passed else 1)

    has_begun.set()
    # Each case has a process of its own, so that none waits for another in the client.
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=run, args=(name,)) for name in cases]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(1 if any(process.exitcode for process in processes) else 0)


def _together(calls: Sequence[Callable[[], Any]]) -> list[Any]:
    with ThreadPoolExecutor(len(calls)) as threads:
        return [future.result() for future in [threads.submit(call) for call in calls]]


def _large_messages(gateway: LoadTarget) -> Case:
    message = inputs.grpc_question(bytes(253 * 10**6)).SerializeToString()

    def send() -> object:
        channel = grpc.insecure_channel(gateway.address)
        generate: Any = channel.unary_stream("/tectum.v1.InferenceService/Generate")
        calls = [generate(message, metadata=tuple(clients.bearer(KEY).items())) for _ in range(4)]
        return _check_codes(calls, ["INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"])

    return send


def _burst(gateway: LoadTarget, expected: Sequence[str]) -> object:
    return _check_codes(clients.start_burst(gateway, 3000, KEY), expected)


def _check_codes(calls: Sequence[Any], expected: Sequence[str]) -> object:
    codes = dict(clients.codes_of(calls))
    assert codes.keys() <= set(expected), codes
    return codes


def _slow_uploads(gateway: LoadTarget) -> str:
    with (
        clients.connections(gateway, 1280, clients.upload_opening(KEY)) as uploads,
        clients.connections(gateway, 200) as silent,
    ):
        for _ in range(8):
            time.sleep(9)
            for upload in uploads:
                with contextlib.suppress(ConnectionError):
                    upload.send(b" ")
        for connection in [*uploads, *silent]:
            connection.settimeout(30)
            with contextlib.suppress(ConnectionError):
                assert connection.recv(12) in (b"", b"HTTP/1.1 503", b"HTTP/1.1 429")
    return "all were ended"


def _exhaust_and_suspend(gateway: LoadTarget) -> object:
    with clients.connections(gateway, 1280, clients.upload_opening(KEY)):
        gateway.case([inputs.small_image()])()
    pages = [image_part(inputs.jpeg(320, 240, page)) for page in range(8)]
    ask = gateway.case([inputs.chat(user(*pages)) for _ in range(16)], [200, 503])
    with ThreadPoolExecutor(1) as thread:
        answers = thread.submit(ask)
        while "tectum_gateway_encoder_backlog_seconds 0.0\n" in gateway.http.get("/metrics").text:
            assert not answers.done(), "the images were done before the gateway could be stopped"
            time.sleep(0.05)
        with suspended(gateway.process):
            time.sleep(20)
        return answers.result()


def _kill_later(pid: int) -> str:
    time.sleep(25)
    psutil.Process(pid).kill()
    return "killed"


def _fuzz(gateway: LoadTarget, requests: Sequence[tuple[str, bytes]]) -> object:
    def send(seed: int) -> int:
        path, body = requests[seed]
        try:
            return gateway.send(body, path, [200, 400, 404])
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from None

    with ThreadPoolExecutor(16) as threads:
        return dict(Counter(threads.map(send, range(len(requests)))))
