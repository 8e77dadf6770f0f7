"""The flags of `chat`, `status` and `batch`, apart from their code, which is slow to import."""

import argparse
from dataclasses import replace
from pathlib import Path

from tectum.cli import flags
from tectum.runtime.settings import FLAGS

_SCHEMA_HELP = "a JSON schema, or its file, which the model is shown and must follow"
_PAGES_HELP = "the pages to use of each PDF, such as 1-3,7 (default: all)"
API_KEY = replace(FLAGS["api_key"], help="the key to send, if the server wants one")


def add_chat_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("question", nargs="?", help="without one, it holds a conversation")
    command.add_argument(
        "-i", "--interactive", action="store_true", help="go on after the question's answer"
    )
    for kind, noun in (("image", "an image"), ("video", "a video"), ("pdf", "a PDF")):
        command.add_argument(
            f"--{kind}",
            dest="media",
            action="append",
            default=[],
            type=lambda path, kind=kind: (kind, Path(path)),  # type: ignore[misc]
            metavar="FILE",
            help=f"{noun} to ask about; repeatable",
        )
    command.add_argument("--pages", help=_PAGES_HELP)
    command.add_argument("--model", help="the served model or one of its adapters")
    command.add_argument("--system", metavar="TEXT", help="a system prompt")
    command.add_argument("--schema", help=_SCHEMA_HELP)
    command.add_argument("--max-tokens", type=int, metavar="N", help="(default: the context left)")
    command.add_argument("--temperature", type=float, default=0.0, metavar="T", help="(default: 0)")
    command.add_argument(
        "--reasoning-effort",
        metavar="EFFORT",
        help="`none` turns thinking off, and `low`, `medium` or `high` on (default: the model's)",
    )
    command.add_argument(
        "--thinking-token-budget", type=int, metavar="N", help="(default: no limit)"
    )
    _add_connection(command, "grpc_port")


def add_status_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("--watch", action="store_true", help="refresh every second")
    command.add_argument("--json", action="store_true", help="print one JSON object a line")
    _add_connection(command, "grpc_port")


def add_batch_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "input",
        type=Path,
        metavar="IN",
        help="requests in OpenAI's batch format; or a folder or file",
    )
    command.add_argument(
        "more_inputs", type=Path, nargs="*", metavar="MORE", help="more of the latter"
    )
    command.add_argument(
        "output", type=Path, metavar="OUT", help="a .jsonl file, or for a table a .csv"
    )
    command.add_argument(
        "--model", help="serve this model for the run (default: use a running server)"
    )
    command.add_argument("--concurrency", type=int, default=32, metavar="N", help="(default: 32)")
    _add_connection(command, "port")
    table = command.add_argument_group("a table, with a row for each file")
    table.add_argument("--prompt", metavar="TEXT", help="what to ask about each file")
    table.add_argument("--schema", help=_SCHEMA_HELP)
    table.add_argument("--pages", help=_PAGES_HELP)
    table.add_argument("--max-tokens", type=int, metavar="N", help="(default: the context left)")
    table.add_argument("--extra-body", metavar="JSON", help="any other fields of a chat request")


def _add_connection(command: argparse.ArgumentParser, port: str) -> None:
    protocol = "gRPC" if port == "grpc_port" else "HTTP"
    address = [
        replace(FLAGS["host"], help="the server's name or address"),
        replace(FLAGS[port], help=f"the server's {protocol} port"),
    ]
    flags.add_flags(command, [*address, API_KEY], lists=False)
    command.add_argument("--tls", action="store_true", help="connect over TLS")
    command.add_argument("--ca-cert", metavar="FILE", help="the same, trusting this authority")
    if port == "grpc_port":
        command.add_argument("--server-name", metavar="NAME", help="the name in its certificate")
