"""`tectum status`: each pod's load, and each waiting request with its reason and its remedy."""

import argparse
import json
import time

import grpc
from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from tectum.cli import connect
from tectum.cli.console import report_console
from tectum.protocol.status_json import status_json
from tectum.runtime.errors import StartupError
from tectum.runtime.settings import Settings
from tectum.runtime.sizes import format_bytes
from tectum.v1 import inference_pb2 as api
from tectum.v1.inference_pb2_grpc import InferenceServiceStub

_REFRESH_SECONDS = 1
_CALL_SECONDS = 10


def status(arguments: argparse.Namespace, settings: Settings) -> int:
    stub = InferenceServiceStub(connect.channel(arguments, settings))

    def ask() -> api.StatusResponse:
        try:
            return stub.Status(api.StatusRequest(), _CALL_SECONDS, connect.authorization(settings))
        except grpc.RpcError as error:
            raise StartupError(connect.describe_failure(error, settings)) from None

    if arguments.json:
        while True:
            print(json.dumps(status_json(ask())), flush=True)
            if not arguments.watch:
                return 0
            time.sleep(_REFRESH_SECONDS)
    if not arguments.watch:
        report_console().print(_report(ask()))
        return 0
    with Live(console=report_console(), auto_refresh=False) as screen:
        while True:
            try:
                screen.update(_report(ask()), refresh=True)
            except StartupError as error:  # Keep watching, since the server may be restarting.
                screen.update(Text(str(error), "red"), refresh=True)
            time.sleep(_REFRESH_SECONDS)


def _report(response: api.StatusResponse) -> RenderableType:
    pods = Table(
        "Pod", "Address", "State", "Load", "KV blocks", "Embeddings", box=None, pad_edge=False
    )
    for pod in response.pods:
        load = f"{pod.load} ({pod.running} running)" if pod.load else "0"
        blocks = f"{pod.kv_blocks_in_use}/{pod.kv_blocks}" if pod.kv_blocks else ""
        cache = (
            f"{format_bytes(pod.embedding_bytes_in_use)}/{format_bytes(pod.embedding_bytes)}"
            if pod.embedding_bytes
            else ""
        )
        state = Text(pod.state, "green" if pod.state == "ready" else "red")
        role = f"{pod.role} ({pod.encoder_quantization})" if pod.encoder_quantization else pod.role
        pods.add_row(Text(role), Text(pod.address), state, load, blocks, cache)

    waiting = [(pod, request) for pod in response.pods for request in pod.waiting]
    lines = [Text(f"\n{len(waiting)} waiting" if waiting else "\nNothing is waiting.", "bold")]
    for pod, request in sorted(waiting, key=lambda pair: -pair[1].seconds_without_progress):
        verb = "stalled" if request.stalled else "waiting"
        lines.append(
            Text.assemble(
                f"\n{request.request_id[:8]} in {pod.role} {pod.address}, ",
                f"{request.age_seconds:.0f} s old, ",
                (
                    f"{verb} for {request.seconds_without_progress:.0f} s on {request.reason}",
                    "red" if request.stalled else "yellow",
                ),
                f"\n  {request.detail}\n  remedy: {request.remedy}",
            )
        )
    if sessions := [session for pod in response.pods for session in pod.sessions]:
        return Group(pods, Text(), _session_table(sessions), *lines)
    return Group(pods, *lines)


def _session_table(sessions: list[api.SessionStatus]) -> Table:
    headings = ("Live session", "Age", "Idle", "Frames", "Kept", "Window", "Questions")
    table = Table(*headings, box=None, pad_edge=False)
    for session in sessions:
        table.add_row(
            session.session_id[:8],
            f"{session.age_seconds:.0f} s",
            f"{session.idle_seconds:.0f} s",
            str(session.frames),
            str(session.frames_kept),
            f"{session.frames_in_window} ({format_bytes(session.window_bytes)})",
            str(session.questions),
        )
    return table
