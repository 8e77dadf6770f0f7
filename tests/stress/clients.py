"""Clients that behave badly, and ways to look at the processes that serve them."""

import contextlib
import json
import resource
import socket
import sys
from collections import Counter
from pathlib import Path

import grpc
import psutil

from tectum.v1.inference_pb2 import GenerateRequest

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
_WITH_FEW_DESCRIPTORS = """
import os, resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
os.execv(sys.argv[1], sys.argv[1:])
"""


def post(server, body, path=CHAT, key=""):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    return server.http.post(path, content=content, headers=bearer(key))


def bearer(key):
    return {"authorization": f"Bearer {key}"} if key else {}


def with_few_descriptors(program):
    return [sys.executable, "-c", _WITH_FEW_DESCRIPTORS, program]


@contextlib.contextmanager
def connections(server, count, opening=b""):
    """Sockets that have sent this much, and then say no more."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with contextlib.ExitStack() as stack:
        sockets = []
        for _ in range(count):
            sockets.append(
                stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            )
            with contextlib.suppress(ConnectionError):  # The server may have made room already.
                sockets[-1].sendall(opening)
        yield sockets


def upload_opening(key=""):
    """The first byte of a body of a million."""
    return _head(CHAT, 10**6, key) + b"{"


def whole_request(body, path=CHAT, key=""):
    content = json.dumps(body).encode()
    return _head(path, len(content), key) + content


def _head(path, length, key):
    headers = {"host": "tectum", "content-length": length, **bearer(key)}
    lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode()


def start_burst(server, count, key=""):
    request = GenerateRequest(prompt="Hello", sampling={"max_tokens": 1})
    metadata = tuple(bearer(key).items())
    return [server.stub.Generate(request, metadata=metadata) for _ in range(count)]


def codes_of(calls):
    for call in calls:
        with contextlib.suppress(grpc.RpcError):
            list(call)
    return Counter(call.code().name for call in calls)


def resident_bytes(process):
    """With its workers. The pages that they share count once for each."""
    total = 0
    for member in [process, *process.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += member.memory_info().rss
    return total


@contextlib.contextmanager
def measuring_growth(process):
    """Yields a list, which afterwards holds the most MiB by which the process has grown."""
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # This resets the peak.
    before, growth = process.memory_info().rss, []
    yield growth
    status = Path(f"/proc/{process.pid}/status").read_text()
    peak_kib = int(status.partition("VmHWM:")[2].split()[0])
    growth.append((1024 * peak_kib - before) // 2**20)
