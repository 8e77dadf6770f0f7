"""`--api-server-count`: several gateway processes, among which Linux divides the connections."""

import sys
from dataclasses import replace

from tectum.cli.children import Children
from tectum.runtime.errors import StartupError
from tectum.runtime.http_server import listen
from tectum.runtime.settings import Role, Settings


def run_api_servers(settings: Settings) -> int:
    count = settings.api_server_count
    if sys.platform != "linux":
        raise StartupError(f"--api-server-count is {count}, but above 1 it needs Linux")
    # The children would share a port with any other server that allows it. A plain socket does not.
    listen(settings.host, settings.port, "--port").close()
    listen(settings.host, settings.grpc_port, "--grpc-port").close()
    names = [f"gateway process {rank}" for rank in range(count)]
    with Children() as children:
        for rank, name in enumerate(names):
            # With one seed, each process would draw for its first request what the others do.
            seed = None if settings.seed is None else (settings.seed + rank) % 2**64
            options = [f"--api-server-rank={rank}"]
            children.start(name, Role.GATEWAY, replace(settings, seed=seed), options)
        return children.wait(names, settings.drain_seconds)
