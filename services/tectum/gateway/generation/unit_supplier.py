"""Answers one request's Needs: gets each unit encoded, and says where it can be fetched."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable

import grpc

from tectum.gateway.fleet import routing
from tectum.gateway.fleet.membership import Fleet
from tectum.gateway.fleet.pods import EncoderPod
from tectum.gateway.prompt.builder import Prompt
from tectum.protocol import wire
from tectum.protocol.plan import Unit
from tectum.runtime import rpc, tracing
from tectum.runtime.errors import Overloaded, PodLost, Unavailable
from tectum.v1.common_pb2 import ModelIdentity
from tectum.v1.decode_pb2 import DecodeServiceGenerateRequest
from tectum.v1.encoder_pb2 import EncodeRequest

Ready = DecodeServiceGenerateRequest.Ready

# Enough to keep an encoder busy, and few enough that a long video lets other requests in.
_UNITS_PER_ENCODER = 4


class UnitSupplier:
    def __init__(
        self,
        prompt: Prompt,
        fleet: Fleet,
        identity: ModelIdentity,
        send: Callable[[Ready], None],
        fail: Callable[[Exception], None],
    ) -> None:
        self._prompt = prompt
        self._units = {unit.key: unit for unit in prompt.plan.units}
        self._fleet = fleet
        self._identity = identity
        self._send = send
        self._fail = fail
        self._turns = asyncio.Semaphore(_UNITS_PER_ENCODER * max(1, len(fleet.encoders.pods)))
        self._one_decoding = asyncio.Lock()  # The first to miss the pixel cache fills it for all.
        self._calls: dict[int, asyncio.Task[None]] = {}
        self._ready: dict[int, Ready] = {}
        self._sent: set[bytes] = set()
        self._losses: Counter[bytes] = Counter()

    def need(self, ticket: int, key: bytes) -> None:
        if ticket in self._ready:
            self._send(self._ready[ticket])
        elif ticket not in self._calls:
            self._calls[ticket] = asyncio.create_task(self._supply(ticket, self._units[key]))

    def settle(self, ticket: int) -> None:
        if call := self._calls.pop(ticket, None):
            call.cancel()

    def close(self) -> None:
        for ticket in list(self._calls):
            self.settle(ticket)

    async def _supply(self, ticket: int, unit: Unit) -> None:
        """A lost, silent or full encoder is left to decode's next Need for this ticket."""
        try:
            await self._hold_lease(ticket, unit)
        except (PodLost, Overloaded):
            pass
        except Exception as error:
            self._fail(error)
        finally:
            self._calls.pop(ticket, None)
            self._ready.pop(ticket, None)

    async def _hold_lease(self, ticket: int, unit: Unit) -> None:
        outbox: rpc.SendQueue[EncodeRequest] = rpc.SendQueue()
        outbox.send(EncodeRequest(unit=wire.unit_to_wire(unit)))
        with contextlib.ExitStack() as stack:
            stack.callback(outbox.close)
            try:
                async with self._turns:
                    pod = routing.pick(
                        await self._fleet.encoders_for(self._identity), unit.key, routing.UNIT_SLACK
                    )
                    call = pod.stub.Encode(outbox.messages(), metadata=tracing.metadata())
                    stack.callback(call.cancel)
                    stack.enter_context(pod.serving(call.cancel))
                    responses = aiter(call)
                    while (response := await anext(responses, None)) and not response.lease:
                        await self._send_pixels(unit, outbox)
                if response:
                    self._sent.discard(unit.key)  # It did the encoder no harm.
                    ready = Ready(ticket=ticket, encoder_address=pod.address, lease=response.lease)
                    self._ready[ticket] = ready
                    self._send(ready)
                    await anext(responses, None)  # The stream ends with the lease.
            except grpc.aio.AioRpcError as status:
                if isinstance(error := rpc.error_from_status(status, "encoder"), PodLost):
                    pod.lost()
                    self._count_loss(unit, pod, error)
                raise error from None
            except asyncio.CancelledError:
                if rpc.task_is_cancelled():
                    raise
                self._count_loss(unit, pod, PodLost(f"the encoder pod is {pod.state}"))

    async def _send_pixels(self, unit: Unit, outbox: rpc.SendQueue[EncodeRequest]) -> None:
        async with self._one_decoding:
            pixels = await self._prompt.pixels[unit.key]()
        self._sent.add(unit.key)
        for chunk in wire.pixel_chunks(pixels):
            outbox.send(EncodeRequest(pixels=chunk))

    def _count_loss(self, unit: Unit, pod: EncoderPod, loss: PodLost) -> None:
        """A unit whose pixels kill or hang encoders must not be offered to all of them."""
        if unit.key in self._sent:
            self._sent.remove(unit.key)
            self._losses[unit.key] += not pod.draining  # It was leaving anyway.
            if self._losses[unit.key] > self._fleet.max_failovers:
                raise Unavailable(
                    f"{loss}; one image or frame has lost {self._losses[unit.key]} encoders, over "
                    f"the limit of {self._fleet.max_failovers} (--max-failovers)"
                )
