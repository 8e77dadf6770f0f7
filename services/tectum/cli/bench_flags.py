"""The flags of `tectum bench`, apart from its code so that `--help` stays instant."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tectum.cli import flags
from tectum.runtime.flag_types import address, integer, number

_SECONDS = number(0.001, 10**6)


def add_flags(command: argparse.ArgumentParser) -> None:
    def add(
        group: Any,
        flag: str,
        parse: Callable[[str], object],
        metavar: str,
        help: str,
        default: object = None,
        **options: Any,
    ) -> None:
        def checked(text: str) -> object:
            try:
                return parse(text)
            except ValueError as error:
                raise argparse.ArgumentTypeError(f"it is {text!r}: {error}") from None

        help += f" (default: {default})" if default else ""
        group.add_argument(
            flag, type=checked, metavar=metavar, help=help, default=default, **options
        )

    target, load = (command.add_mutually_exclusive_group() for _ in range(2))
    add(target, "--url", _url, "URL", "an OpenAI-compatible server", "http://127.0.0.1:8000")
    add(target, "--grpc", address, "HOST:PORT", "Tectum's gRPC port, without TLS")
    add(
        target,
        "--compare",
        Path,
        "FILE",
        "show saved runs beside the first, and send nothing",
        nargs="+",
    )
    flags.add_flags(command, ["api_key"], lists=False)
    add(command, "--model", str, "NAME", "(default: the server's first)", "")
    command.add_argument(
        "--workload",
        choices=["text", "photo", "repeated-photo", "sliding-video"],
        default="text",
        help="(default: text)",
    )
    add(
        load,
        "--concurrency",
        _several(integer(1, 4096)),
        "N,...",
        "clients that each wait for an answer",
        "1",
    )
    add(load, "--rate", _several(number(0.001, 10**4)), "R,...", "random arrivals a second")
    add(
        command,
        "--requests",
        integer(1, 10**5),
        "N",
        "for each concurrency or rate (default: 8, or 4 for each client; 32 at a rate)",
    )
    add(command, "--prompt-words", integer(0, 10**6), "N", "new words in each prompt", 64)
    add(command, "--output-tokens", integer(1), "N", "tokens in each answer", 128)
    add(
        command,
        "--goal-first-token",
        _SECONDS,
        "SECONDS",
        "the longest that counts towards goodput",
        10.0,
    )
    add(
        command, "--goal-between-tokens", _SECONDS, "SECONDS", "likewise, for an answer's mean", 0.1
    )
    add(command, "--timeout", _SECONDS, "SECONDS", "for each request", 600.0)
    add(command, "--label", str, "NAME", "the run's name (default: the server's address)")
    add(command, "--json", _writable(), "FILE", "save the run")
    add(command, "--plot", _writable(".png", ".svg", ".pdf"), "FILE", "draw it, as PNG, SVG or PDF")


def _several(parse: Callable[[str], float]) -> Callable[[str], list[float]]:
    return lambda text: sorted(set(map(parse, text.split(","))))


def _url(text: str) -> str:
    if not text.startswith(("http://", "https://")) or "@" in text:
        raise ValueError(
            "expected http://HOST:PORT or https://HOST:PORT, with any key in --api-key"
        )
    return text


def _writable(*suffixes: str) -> Callable[[str], Path]:
    """Checked now, so that a long run is not lost at its end."""

    def parse(text: str) -> Path:
        if not (file := Path(text)).parent.is_dir() or file.is_dir():
            raise ValueError("expected a file in a folder that exists")
        if suffixes and file.suffix.lower() not in suffixes:
            raise ValueError(f"expected a name that ends in {', '.join(suffixes)}")
        return file

    return parse
