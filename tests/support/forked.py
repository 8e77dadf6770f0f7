"""Services that are forked from a process which has already imported torch and transformers.

Imports are most of what a tiny model's server spends on starting. A forked service is still a
process of its own, and runs the command's `main`. Tests of starting, stopping or memory use the
command itself, through `Server` and `serving`.
"""

import contextlib
import multiprocessing
import os
import sys

import psutil

from tectum.cli import flags as cli_flags
from tectum.cli.main import build_parser, main, parse_arguments
from tectum.cli.serve import service_settings
from tectum.models.loading.checkpoint import Checkpoint
from tectum.runtime.addresses import free_ports
from tests.support.server import Server

_FORK_SERVER = multiprocessing.get_context("forkserver")
_FORK_SERVER.set_forkserver_preload(["tests.support.preloaded"])


def _run_service(words, log_path, env, patch):
    log = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = ["tectum", *words]
    if patch:
        patch()
    main()


class ForkedProcess(_FORK_SERVER.Process):
    """Has the methods of `subprocess.Popen` that tests use."""

    def poll(self):
        return self.exitcode

    def wait(self, timeout=None):
        self.join(timeout)
        assert self.exitcode is not None, f"it still runs after {timeout} s"
        return self.exitcode

    def send_signal(self, number):
        if self.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


class ForkedServer(Server):
    """One service. `patch` is a function that runs in its process first.

    A variable in `env` has no effect on a library that reads it only while being imported.
    """

    def _start(self, words, env=os.environ, patch=None):
        process = ForkedProcess(target=_run_service, args=(words, self._log.name, dict(env), patch))
        process.start()
        return process


class ForkedGateway(ForkedServer):
    """Stands for all the services, as the `Server` of `tectum serve` does."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.pods = {}

    @property
    def log(self):
        return "".join(pod.log for pod in self.pods.values()) + super().log

    def children(self):
        services = self.pods | {"gateway": self}
        return {name: psutil.Process(service.process.pid) for name, service in services.items()}


@contextlib.contextmanager
def serving_forked(model, *flags):
    """The services that `tectum serve` would start, with the flags that it would give them."""
    port, grpc_port = free_ports(2)
    words = ["serve", *map(str, [model, f"--port={port}", f"--grpc-port={grpc_port}", *flags])]
    settings = cli_flags.read_settings(parse_arguments(build_parser(), words))
    services = service_settings(settings, Checkpoint.of(settings, with_weights=True))
    env = os.environ | cli_flags.secret_variables(settings)
    with contextlib.ExitStack() as stack:
        started = {}
        for role, own in services.items():
            *own_flags, _, folder = cli_flags.command_line(own, role)
            name, ports = role.name.lower(), (own.port, own.grpc_port)
            kind = ForkedGateway if name == "gateway" else ForkedServer
            started[name] = stack.enter_context(
                kind(name, folder, *own_flags, ports=ports, env=env)
            )
        for service in started.values():
            service.wait_until_ready()
        gateway = started.pop("gateway")
        gateway.pods = started
        yield gateway
