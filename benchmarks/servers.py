"""Starting a server on loopback for the length of a measurement."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from tectum.runtime.addresses import free_ports
from tectum.runtime.http_get import http_get


@contextlib.contextmanager
def serving(
    command: list[str], ready_path: str, log: Path, environment: Mapping[str, str] | None = None
) -> Iterator[tuple[str, int]]:
    """Yields the server's URL and its process id."""
    (port,) = free_ports(1)
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("w") as output:
        address = ["--host", "127.0.0.1", "--port", str(port)]
        server = subprocess.Popen(
            [*command, *address], stdout=output, stderr=output, env=environment
        )
    try:
        while not http_get(f"127.0.0.1:{port}", ready_path):
            if server.poll() is not None:
                sys.exit(f"the server did not start; see {log}")
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}", server.pid
    finally:
        server.terminate()
        server.wait()


def serving_tectum(
    log: Path, *arguments: str, python: str = sys.executable, speculates: bool = False
) -> contextlib.AbstractContextManager[tuple[str, int]]:
    """Small models and random weights repeat themselves, so speculation would flatter them."""
    command = [python, "-P", "-m", "tectum", "serve", *arguments]
    if python == sys.executable and not speculates:  # The last release has no such flag.
        command.append('--speculative-config={"method": "none"}')
    command.append(f"--grpc-port={free_ports(1)[0]}")
    return serving(command, "/readyz", log)
