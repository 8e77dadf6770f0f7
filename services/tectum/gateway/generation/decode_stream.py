"""A request's stream with one decode pod, with its Needs answered on the side."""

import asyncio
from collections.abc import Callable

import grpc

from tectum.gateway.fleet.membership import Fleet
from tectum.gateway.fleet.pods import DecodePod
from tectum.gateway.generation.unit_supplier import UnitSupplier
from tectum.gateway.prompt.builder import Prompt
from tectum.runtime import rpc, tracing
from tectum.runtime.errors import PodLost
from tectum.v1.decode_pb2 import DecodeServiceGenerateRequest as ToDecode
from tectum.v1.decode_pb2 import DecodeServiceGenerateResponse as FromDecode


class DecodeStream:
    def __init__(self, pod: DecodePod, start: ToDecode.Start, prompt: Prompt, fleet: Fleet) -> None:
        self.was_accepted = False
        self._pod = pod
        self._outbox: rpc.SendQueue[ToDecode] = rpc.SendQueue()
        self._outbox.send(ToDecode(start=start))
        self._supplier = UnitSupplier(
            prompt, fleet, pod.identity, lambda ready: self.send(ToDecode(ready=ready)), self._fail
        )
        self._failure: Exception | None = None
        self._cancel: Callable[[], object] = lambda: None

    def send(self, message: ToDecode) -> None:
        self._outbox.send(message)

    async def run(self, receive: Callable[[FromDecode], None]) -> None:
        """Until decode ends the stream. `PodLost` means that another pod may carry on."""
        call = self._pod.stub.Generate(self._outbox.messages(), metadata=tracing.metadata())
        self._cancel = call.cancel
        try:
            with self._pod.serving(call.cancel):
                self.was_accepted = rpc.ACCEPTED in (await call.initial_metadata() or ())
                async for response in call:
                    match response.WhichOneof("step"):
                        case "need":
                            self._supplier.need(response.need.ticket, response.need.key)
                        case "settled":
                            self._supplier.settle(response.settled)
                        case _:
                            receive(response)
        except grpc.aio.AioRpcError as status:
            if isinstance(error := rpc.error_from_status(status, "decode"), PodLost):
                self._pod.lost()
            raise error from None
        except asyncio.CancelledError:
            if rpc.task_is_cancelled():
                raise
            raise self._failure or PodLost(f"the decode pod is {self._pod.state}") from None
        finally:
            call.cancel()
            self._outbox.close()
            self._supplier.close()

    def _fail(self, error: Exception) -> None:
        self._failure = error
        self._cancel()
