"""The shell around each service: its two ports, health, reflection, signals and exit."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, NoReturn

import uvicorn
import uvloop
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from starlette.exceptions import HTTPException

from tectum.runtime import rpc
from tectum.runtime.addresses import join_address
from tectum.runtime.errors import StartupError, error_body, quoted
from tectum.runtime.metrics import Metrics
from tectum.runtime.probes import probe_routes
from tectum.runtime.settings import Settings

logger = logging.getLogger(__name__)

_STOP_GRACE_SECONDS = 1


class Service:
    """Both ports are taken first, so that a clash is reported before a long load, not after."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.metrics = Metrics()
        self._ready = False
        self._started = False
        self._names: list[str] = []
        self._health = health.aio.HealthServicer()

        self.http = FastAPI(openapi_url=None, exception_handlers={HTTPException: self._no_route})
        routes = probe_routes(lambda: self._ready, self.metrics.registry, settings.include_metrics)
        self.http.include_router(routes)
        self._socket = _listen(settings.host, settings.port, "--port")

        self.grpc = rpc.new_server(settings.max_request_bytes)
        # gRPC does not say why a port cannot be had, so find out with a plain socket.
        _listen(settings.host, settings.grpc_port, "--grpc-port").close()
        self.grpc.add_insecure_port(join_address(settings.host, settings.grpc_port))

    async def start(self, *service_names: str) -> None:
        """Start answering gRPC calls, once the named services have been added."""
        self._names = ["", *service_names]
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc)
        names = [*service_names, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self.grpc)
        await self.set_ready(False)
        await self.grpc.start()
        self._started = True

    async def set_ready(self, ready: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in self._names:
            await self._health.set(name, statuses.SERVING if ready else statuses.NOT_SERVING)
        self._ready = ready

    async def run(self, work: Coroutine[Any, Any, None]) -> None:
        """Serve until a signal comes, or raise what `work` raises."""
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        config = uvicorn.Config(
            self.http, lifespan="off", log_config=None, access_log=False, timeout_keep_alive=75
        )
        jobs = [work, stop.wait(), _HttpServer(config).serve([self._socket])]
        done, _ = await asyncio.wait(map(asyncio.create_task, jobs), return_when="FIRST_COMPLETED")
        await self.set_ready(False)
        if self._started:
            await self.grpc.stop(_STOP_GRACE_SECONDS)
        for job in done:
            job.result()

    async def _no_route(self, request: Request, error: HTTPException) -> Response:
        status, message = error.status_code, f"{error.detail}: {quoted(request.url.path)}"
        if not self._started:
            status, message = 503, "the service is still loading"
        return JSONResponse(error_body(status, message), status, error.headers)


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # Signals stop both servers, so they are the Service's to handle.

    async def main_loop(self) -> None:
        # uvicorn wakes ten times a second to look for signals. The Date header needs only one.
        while not await self.on_tick(0):  # noqa: ASYNC110
            await asyncio.sleep(1)


def run_service(
    settings: Settings,
    serve: Callable[[Service], Coroutine[Any, Any, None]],
) -> NoReturn:
    async def main() -> None:
        status = 1
        try:
            service = Service(settings)
            await service.run(serve(service))
            status = 0
        except StartupError as error:
            logger.error("%s", error)
        except Exception:
            logger.exception("the service failed")
        # A thread may be deep in a step or a load. Finalizing Python under it can crash or hang.
        sys.stderr.flush()
        os._exit(status)

    uvloop.run(main())
    raise AssertionError("unreachable")


def _listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        address = join_address(host, port)
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise StartupError(f"cannot listen on {address}: {reason} (--host, {flag})") from None
