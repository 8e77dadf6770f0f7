"""The gateway's processor time for a streamed token and for a short request, against the release's.

Both gateways are real processes. They take turns in front of one decode service, whose model does
nothing and takes 12 ms a step. A token's time is what long answers cost beyond the same requests
with answers of one token, so it leaves out what a request costs, which has a row of its own.

Decode sends together the tokens that come within --stream-delay of each other, to both gateways
alike. Over HTTP those share a chunk, in both. Over gRPC each token is a response of its own, except
in the row for `merge_tokens`, a field that the release ignores. No gateway waits for more tokens.
"""

import argparse
import asyncio
import contextlib
import json
import statistics
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import grpc
import httpx
import psutil
import uvloop

from benchmarks.servers import serving
from tectum.models.loading.checkpoint import Checkpoint
from tectum.runtime.addresses import free_ports
from tectum.runtime.settings import DEFAULT_MODEL
from tectum.v1 import inference_pb2 as api
from tectum.v1.inference_pb2_grpc import InferenceServiceStub
from tests.support.released import RELEASED, install

QUESTION = "Explain in plain words how a scheduler shares one GPU among many requests."
SHORT_REQUESTS_AT_ONCE = 8
SHORT_REQUESTS_EACH = 30


@dataclass(frozen=True)
class RunningService:
    url: str
    grpc_address: str
    process: psutil.Process


async def chat(client: httpx.AsyncClient, tokens: int, *, stream: bool) -> None:
    body = {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": tokens}
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    response = await client.post("/v1/chat/completions", json=body | options)
    response.raise_for_status()
    with_usage = response.text.split("data: ")[-2] if stream else response.text
    assert json.loads(with_usage)["usage"]["completion_tokens"] == tokens


async def http_streams(gateway: RunningService, streams: int, tokens: int) -> None:
    async with _http_client(gateway) as client:
        await asyncio.gather(*(chat(client, tokens, stream=True) for _ in range(streams)))


async def short_requests(gateway: RunningService) -> None:
    async def one_after_another() -> None:
        for _ in range(SHORT_REQUESTS_EACH):
            await chat(client, tokens=2, stream=False)

    async with _http_client(gateway) as client:
        await asyncio.gather(*(one_after_another() for _ in range(SHORT_REQUESTS_AT_ONCE)))


async def grpc_streams(gateway: RunningService, streams: int, tokens: int, *, merge: bool) -> None:
    request = api.GenerateRequest(
        messages=[api.Message(role="user", parts=[api.Part(text=QUESTION)])],
        sampling=api.Sampling(max_tokens=tokens),
        merge_tokens=merge,
    )

    async def read_one() -> None:
        responses = InferenceServiceStub(channel).Generate(request)
        assert sum([len(response.token_ids) async for response in responses]) == tokens

    async with grpc.aio.insecure_channel(gateway.grpc_address) as channel:
        await asyncio.gather(*(read_one() for _ in range(streams)))


def _http_client(gateway: RunningService) -> httpx.AsyncClient:
    limits = httpx.Limits(max_connections=None)
    return httpx.AsyncClient(base_url=gateway.url, timeout=300, limits=limits, trust_env=False)


async def cpu_seconds(gateway: RunningService, work: Awaitable[None]) -> float:
    """What the work takes of all the gateway's threads, in its own code and in the system's."""
    before = gateway.process.cpu_times()
    await work
    after = gateway.process.cpu_times()
    return float(after.user + after.system - before.user - before.system)


async def token_cost(
    streams: Callable[[RunningService, int, int], Awaitable[None]],
    gateway: RunningService,
    arguments: argparse.Namespace,
) -> float:
    requests_alone = await cpu_seconds(gateway, streams(gateway, arguments.streams, 1))
    whole = await cpu_seconds(gateway, streams(gateway, arguments.streams, 1 + arguments.tokens))
    return (whole - requests_alone) / int(arguments.streams * arguments.tokens)


async def request_cost(gateway: RunningService, arguments: argparse.Namespace) -> float:
    seconds = await cpu_seconds(gateway, short_requests(gateway))
    return seconds / (SHORT_REQUESTS_AT_ONCE * SHORT_REQUESTS_EACH)


COSTS: dict[str, Callable[[RunningService, argparse.Namespace], Awaitable[float]]] = {
    "a token over HTTP": partial(token_cost, http_streams),
    "a token over gRPC": partial(token_cost, partial(grpc_streams, merge=False)),
    "a token over gRPC, merge_tokens": partial(token_cost, partial(grpc_streams, merge=True)),
    "a short request": request_cost,
}


async def measure(gateways: dict[str, RunningService], arguments: argparse.Namespace) -> None:
    for gateway in gateways.values():  # The first calls pay for imports and caches.
        await http_streams(gateway, arguments.streams, 100)
        await grpc_streams(gateway, 2, 16, merge=False)
    print(f"{arguments.streams} streams of {arguments.tokens} tokens, with --stream-delay", end=" ")
    print(f"{arguments.stream_delay:g}. Medians of {arguments.rounds} rounds, in microseconds.")
    print(f"{'':34}{RELEASED:>9}{'today':>9}   ratio (range)")
    for title, cost in COSTS.items():
        costs: dict[str, list[float]] = {name: [] for name in gateways}
        order = list(gateways)
        for _ in range(arguments.rounds):
            for name in order:
                costs[name].append(1e6 * await cost(gateways[name], arguments))
            order.reverse()
        ratios = [new / old for old, new in zip(costs["release"], costs["today"], strict=True)]
        medians = "".join(f"{statistics.median(costs[name]):9.0f}" for name in gateways)
        spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{title:34}{medians}   {statistics.median(ratios):.2f} {spread}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=48)
    parser.add_argument("--tokens", type=int, default=400)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--stream-delay", type=float, default=0.04, help="decode's flag")
    arguments = parser.parse_args()
    model = str(Checkpoint.find(DEFAULT_MODEL, with_weights=False).folder)
    pythons = {"release": str(install().python), "today": sys.executable}

    with contextlib.ExitStack() as servers:

        def start(name: str, *command: str) -> RunningService:
            (grpc_port,) = free_ports(1)
            words = [*command, model, f"--grpc-port={grpc_port}"]
            log = Path(f"build/bench-gateway-{name}.log")
            url, pid = servers.enter_context(serving(words, "/readyz", log))
            return RunningService(url, f"127.0.0.1:{grpc_port}", psutil.Process(pid))

        delay = f"--stream-delay={arguments.stream_delay}"
        decode = start("decode", sys.executable, "-m", "benchmarks.paced_decode", delay)
        link = f"--decode={decode.grpc_address}"
        gateways = {
            name: start(name, python, "-P", "-m", "tectum", "gateway", link)
            for name, python in pythons.items()
        }
        uvloop.run(measure(gateways, arguments))


if __name__ == "__main__":
    main()
