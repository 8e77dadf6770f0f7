"""Gets each unit that a decode pod needs encoded, and tells the pod where to fetch it.

1. Decode sends `Need`, with a unit's key and a ticket, shortly before it prefills that unit.
2. The supplier opens an `Encode` stream to the unit's encoder, and sends the pixels if asked to.
3. The encoder answers with a lease, which pins the embedding for as long as the stream is open.
4. The supplier sends `Ready` to decode, which fetches the embedding from the encoder itself.
5. Decode settles the ticket, and the supplier closes the stream.

Decode repeats a `Need` that goes unanswered, so nothing is retried here. If the encoder has worked
since the last one, the answer is `queued`, which tells decode that the request is not stuck.
"""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable

import grpc

from tectum.gateway.fleet import routing
from tectum.gateway.fleet.membership import Fleet
from tectum.gateway.fleet.pods import EncoderPod
from tectum.gateway.prompt.prompt import Prompt
from tectum.protocol import wire
from tectum.protocol.place import Place
from tectum.protocol.plan import Pixels, Unit
from tectum.runtime import rpc, tracing
from tectum.runtime.errors import Overloaded, PodLost, Unavailable
from tectum.v1.common_pb2 import ModelIdentity
from tectum.v1.decode_pb2 import DecodeServiceGenerateRequest
from tectum.v1.encoder_pb2 import EncodeRequest

Ready = DecodeServiceGenerateRequest.Ready
_EncodeQueue = rpc.SendQueue[EncodeRequest | Pixels]

# Enough to keep an encoder busy, and few enough that a long video lets other requests in.
_UNITS_PER_ENCODER = 4


class UnitSupplier:
    def __init__(
        self,
        prompt: Prompt,
        place: Place,
        fleet: Fleet,
        identity: ModelIdentity,
        *,
        max_failovers: int,
        on_ready: Callable[[Ready], None],
        on_queued: Callable[[int], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        self._prompt = prompt
        self._units = {unit.key: unit for unit in prompt.plan.units}
        self._place = place
        self._rollout = fleet.rollout
        self._backlog = fleet.backlog
        self._identity = identity
        self._max_failovers = max_failovers
        self._on_ready = on_ready
        self._on_queued = on_queued
        self._on_error = on_error
        self._encoding = asyncio.Semaphore(_UNITS_PER_ENCODER * max(1, len(fleet.encoders.pods)))
        # A miss in the pixel cache reads ahead. If the units take turns, the later ones then hit.
        self._getting_pixels = asyncio.Lock()
        self._tasks: dict[int, asyncio.Task[None]] = {}  # By ticket.
        self._ready: dict[int, Ready] = {}  # By ticket.
        # The keys of the units whose pixels an encoder has been sent, and has not yet encoded.
        self._pixels_sent: set[bytes] = set()
        self._encoders_lost: Counter[bytes] = Counter()  # By unit key.
        self._queued_at: dict[int, EncoderPod] = {}  # By ticket.
        self._reported_at = place.arrival  # Decode has been told of all progress before this.

    def need(self, ticket: int, key: bytes) -> None:
        if ticket in self._ready:
            self._on_ready(self._ready[ticket])
            return
        if ticket not in self._tasks:
            self._tasks[ticket] = asyncio.create_task(self._supply(ticket, self._units[key]))
        self._report_progress(ticket)

    def settle(self, ticket: int) -> None:
        self._queued_at.pop(ticket, None)
        if task := self._tasks.pop(ticket, None):
            task.cancel()

    def close(self) -> None:
        for ticket in list(self._tasks):
            self.settle(ticket)

    def _report_progress(self, ticket: int) -> None:
        pod = self._queued_at.get(ticket)
        if pod is None or pod.problem:
            return
        # A tower may stand still because it waits for pixels, so decoding them counts too.
        if max(pod.worked_at, self._prompt.workers_progress_at) > self._reported_at:
            self._reported_at = time.monotonic()
            self._on_queued(ticket)

    async def _supply(self, ticket: int, unit: Unit) -> None:
        try:
            await self._encode_and_hold_lease(ticket, unit)
        except (PodLost, Overloaded):
            pass  # The encoder is lost, silent or full. Decode's next Need tries again.
        except Exception as error:
            self._on_error(error)
        finally:
            self._tasks.pop(ticket, None)
            self._ready.pop(ticket, None)

    async def _encode_and_hold_lease(self, ticket: int, unit: Unit) -> None:
        send_queue: _EncodeQueue = rpc.SendQueue()
        with contextlib.ExitStack() as stack:
            stack.callback(send_queue.close)
            try:
                async with self._encoding:
                    encoders = await self._rollout.encoders_for(self._identity)
                    pod = routing.pick(encoders, unit.key, routing.UNIT_SLACK)
                    self._queued_at[ticket] = pod
                    self._report_progress(ticket)
                    place = wire.place_to_wire(self._place, time.monotonic())
                    send_queue.send(
                        EncodeRequest(
                            unit=wire.unit_to_wire(unit), place=place, model=self._identity
                        )
                    )
                    call = pod.encode(_requests(send_queue), metadata=tracing.metadata())
                    stack.callback(call.cancel)
                    stack.enter_context(pod.track_call(call.cancel))
                    responses = aiter(call)
                    response = await anext(responses, None)
                    while response and not response.lease:  # The encoder asks for the pixels.
                        await self._send_pixels(unit, send_queue)
                        response = await anext(responses, None)
                if response:
                    self._pixels_sent.discard(unit.key)
                    self._queued_at.pop(ticket, None)
                    self._backlog.mark_encoded(unit.key)
                    ready = Ready(ticket=ticket, encoder_address=pod.address, lease=response.lease)
                    self._ready[ticket] = ready
                    self._on_ready(ready)
                    await anext(responses, None)  # The encoder ends the stream when the lease ends.
            except grpc.aio.AioRpcError as status:
                error = rpc.error_from_status(status, "encoder")
                if isinstance(error, PodLost):
                    pod.note_failed_call(status.code())
                    self._count_loss(unit, pod, error)
                raise error from None
            except asyncio.CancelledError:
                if rpc.task_is_cancelled():
                    raise
                # Only the call was cancelled, because the encoder has a problem.
                self._count_loss(unit, pod, PodLost(f"the encoder pod is {pod.state}"))

    async def _send_pixels(self, unit: Unit, send_queue: _EncodeQueue) -> None:
        async with self._getting_pixels:
            pixels = await self._prompt.pixels(unit.key, self._place)
        self._pixels_sent.add(unit.key)
        send_queue.send(pixels)

    def _count_loss(self, unit: Unit, pod: EncoderPod, loss: PodLost) -> None:
        """A unit whose pixels kill or hang encoders must not be offered to all of them."""
        if unit.key not in self._pixels_sent:
            return
        self._pixels_sent.remove(unit.key)
        if not pod.draining:  # A pod that was leaving anyway is not held against the unit.
            self._encoders_lost[unit.key] += 1
        lost = self._encoders_lost[unit.key]
        if lost > self._max_failovers:
            raise Unavailable(
                f"{loss}; one image or frame has lost {lost} encoders, over the limit of "
                f"{self._max_failovers} (--max-failovers)"
            )


async def _requests(send_queue: _EncodeQueue) -> AsyncIterator[bytes]:
    """A chunk is made only when the last has been written, so that it reuses that one's memory."""
    async for item in send_queue.messages():
        if isinstance(item, Pixels):
            for request in wire.serialized_pixel_requests(item):
                yield request
            del item, request  # The stream stays open for as long as the lease does.
        else:
            yield item.SerializeToString()
