"""Answers one request's Needs: gets each unit encoded, and says where it can be fetched."""

import asyncio
from collections.abc import Callable

import grpc

from tectum.gateway.fleet import EncoderPod, Tier, by_preference
from tectum.gateway.prompts import Prompt
from tectum.protocol import wire
from tectum.protocol.plan import Unit
from tectum.runtime import rpc
from tectum.runtime.errors import Overloaded, Unavailable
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
        encoders: Tier[EncoderPod],
        identity: ModelIdentity,
        send: Callable[[Ready], None],
        fail: Callable[[Exception], None],
    ) -> None:
        self._prompt = prompt
        self._units = {unit.key: unit for unit in prompt.plan.units}
        self._encoders = encoders
        self._identity = identity
        self._send = send
        self._fail = fail
        self._turns = asyncio.Semaphore(_UNITS_PER_ENCODER * max(1, len(encoders.pods)))
        self._one_decoding = asyncio.Lock()  # The first to miss the pixel cache fills it for all.
        self._calls: dict[int, asyncio.Task[None]] = {}
        self._ready: dict[int, Ready] = {}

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
        try:
            await self._hold_lease(ticket, unit)
        except grpc.aio.AioRpcError as status:
            error = rpc.error_from_status(status, "encoder")
            # A lost or full encoder is left to decode's next Need for this ticket.
            if not isinstance(error, Unavailable | Overloaded):
                self._fail(error)
        except Exception as error:
            self._fail(error)
        finally:
            self._calls.pop(ticket, None)
            self._ready.pop(ticket, None)

    async def _hold_lease(self, ticket: int, unit: Unit) -> None:
        outbox: rpc.Outbox[EncodeRequest] = rpc.Outbox()
        outbox.send(EncodeRequest(unit=wire.unit_to_wire(unit)))
        call = None
        try:
            async with self._turns:
                pod = by_preference(await self._encoders.wait_for_up(self._identity), unit.key)[0]
                call = pod.stub.Encode(outbox.messages())
                responses = aiter(call)
                while (response := await anext(responses, None)) and not response.lease:
                    async with self._one_decoding:
                        pixels = await self._prompt.pixels[unit.key]()
                    for chunk in wire.pixel_chunks(pixels):
                        outbox.send(EncodeRequest(pixels=chunk))
                    del pixels
            if response:
                ready = Ready(ticket=ticket, encoder_address=pod.address, lease=response.lease)
                self._ready[ticket] = ready
                self._send(ready)
                await anext(responses, None)  # The stream ends with the lease.
        finally:
            if call:
                call.cancel()
            outbox.close()
