"""`tectum serve`: three child processes that live and die together."""

import contextlib
import logging
import math
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace

from tectum.cli.flags import command_line, secret_variables
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.quantization.methods import method_of
from tectum.models.registry import family_of
from tectum.runtime.addresses import LOOPBACK, free_ports, join_address, reachable_host
from tectum.runtime.http_get import http_get
from tectum.runtime.settings import Role, Settings

logger = logging.getLogger(__name__)

_STOP_SECONDS = 5
_WAKE_SECONDS = 0.5

Children = dict[str, subprocess.Popen[bytes]]
# Each item is the name of a child that has exited, or the number of a signal that has arrived.
Endings = queue.SimpleQueue[str | int]


def serve(settings: Settings) -> int:
    started = time.monotonic()
    logger.info("fetching %s", settings.model)
    # A format that cannot be served is refused before its weights are downloaded.
    method_of(Checkpoint.of(settings, with_weights=False), settings.quantization)
    checkpoint = Checkpoint.of(settings, with_weights=True)
    services = service_settings(settings, checkpoint)

    endings: Endings = queue.SimpleQueue()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: endings.put(received))
    children: Children = {}
    try:
        for role, own in services.items():
            name = str(role.name).lower()
            arguments = command_line(own, role)
            children[name] = _start(name, arguments, secret_variables(settings), endings)
        while endings.empty() and not _is_ready(services):
            time.sleep(0.1)
        if endings.empty():
            _announce(settings, time.monotonic() - started)
        ended = _next_ending(endings)
        if ended == signal.SIGTERM:
            _drain(children, endings, settings.drain_seconds)
        if isinstance(ended, int):
            return 0
        logger.error("%s exited with status %d; stopping the rest", ended, children[ended].wait())
        return 1
    finally:
        _stop(children)


def _announce(settings: Settings, seconds: float) -> None:
    host = reachable_host(settings.host)
    scheme = "https" if settings.ssl_certfile else "http"
    url = f"{scheme}://{join_address(host, settings.port)}/v1"
    grpc_address = join_address(host, settings.grpc_port)
    logger.info("ready in %.1f s: OpenAI's API at %s, gRPC at %s", seconds, url, grpc_address)


def service_settings(settings: Settings, checkpoint: Checkpoint) -> dict[Role, Settings]:
    # The children get the folder, so they agree on a revision and need no network.
    names = settings.model_names
    settings = replace(settings, model=str(checkpoint.folder), served_model_name=names)
    roles = [Role.DECODE, Role.ENCODER] if family_of(checkpoint).takes_media else [Role.DECODE]
    ports = iter(free_ports(2 * len(roles)))
    inner = {
        role: replace(settings, host=LOOPBACK, port=next(ports), grpc_port=next(ports))
        for role in roles
    }

    if encoder := inner.get(Role.ENCODER):
        inner[Role.DECODE] = replace(
            inner[Role.DECODE], shares_gpu_with_grpc=join_address(LOOPBACK, encoder.grpc_port)
        )

    def grpc_addresses(role: Role) -> tuple[str, ...]:
        return (join_address(LOOPBACK, inner[role].grpc_port),) if role in inner else ()

    gateway = replace(
        settings,
        decode=grpc_addresses(Role.DECODE),
        encoder=grpc_addresses(Role.ENCODER),
        include_metrics=tuple(join_address(LOOPBACK, s.port) for s in inner.values()),
    )
    return {**inner, Role.GATEWAY: gateway}


def _is_ready(services: dict[Role, Settings]) -> bool:
    """Asks the gateway last, since another server would answer if it had taken that port."""
    return all(
        http_get(
            join_address(reachable_host(s.host), s.port),
            "/readyz",
            tls=role is Role.GATEWAY and bool(s.ssl_certfile),
        )
        for role, s in services.items()
    )


def _start(
    name: str, arguments: list[str], variables: dict[str, str], endings: Endings
) -> subprocess.Popen[bytes]:
    # -P keeps the working directory off the import path. In its own process group, a child does
    # not hear Ctrl-C, so its exit is never taken for a crash.
    command = [sys.executable, "-P", "-m", "tectum", name, "--exit-with-stdin", *arguments]
    child = subprocess.Popen(
        command, stdin=subprocess.PIPE, env=os.environ | variables, start_new_session=True
    )

    def report_exit() -> None:
        child.wait()
        endings.put(name)

    threading.Thread(target=report_exit, daemon=True).start()
    return child


def _drain(children: Children, endings: Endings, seconds: float) -> None:
    """The gateway goes first, because its running requests need the other two."""
    children["gateway"].terminate()
    deadline = time.monotonic() + seconds + _STOP_SECONDS
    with contextlib.suppress(TimeoutError):
        while _next_ending(endings, deadline) == signal.SIGTERM:
            pass


def _next_ending(endings: Endings, deadline: float = math.inf) -> str | int:
    """Waits in short turns, because the system may give a signal to any thread.

    Python runs the handler only in the main thread, and does not wake it for that.
    """
    while time.monotonic() < deadline:
        with contextlib.suppress(queue.Empty):
            return endings.get(timeout=_WAKE_SECONDS)
    raise TimeoutError


def _stop(children: Children) -> None:
    for child in children.values():
        child.send_signal(signal.SIGINT)
    deadline = time.monotonic() + _STOP_SECONDS
    for child in children.values():
        try:
            child.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()
