"""Stands in for gRPC between the real stubs and the real servicers, on one event loop."""

import asyncio
import contextlib
from functools import partial

import grpc
from grpc.aio import AioRpcError, Metadata

from tectum.v1.encoder_pb2 import EncodeRequest


class Aborted(BaseException):
    """Unwinds a handler that has set its status."""


class Network:
    def __init__(self, rng):
        self.rng = rng
        self.pods = {}  # By address. Each has a `servicer`, `spawn` and a list of `calls`.
        self.sheds_calls = lambda: False

    def channel(self, address, settings):
        return Channel(self, address)

    async def delay(self):
        await asyncio.sleep(self.rng.uniform(0, 0.005))


class Channel:
    def __init__(self, network, address):
        self.network, self.address = network, address
        self.name = f"channel {network.rng.random()}"

    def stream_stream(self, path, **_):
        return partial(FakeCall, self, path.rpartition("/")[2])

    unary_stream = stream_unary = stream_stream

    def unary_unary(self, path, **_):
        async def invoke(request, **_):
            return await anext(aiter(self.stream_stream(path)(request)))

        return invoke

    async def close(self):
        pass


class FakeCall:
    """Both ends of a call: what a stub returns, and the context that a servicer is given."""

    def __init__(self, channel, method, requests, metadata=()):
        self._channel, self._metadata = channel, Metadata(*metadata)
        self._headers, self._has_headers = Metadata(), asyncio.Event()
        self._responses = asyncio.Queue()
        self._is_done = False
        self._handler = None
        self._pod = channel.network.pods.get(channel.address)
        if self._pod is None:
            self.lose_connection()
        elif method in ("Generate", "Multiplex") and channel.network.sheds_calls():
            self._end(AioRpcError(grpc.StatusCode.CANCELLED, Metadata(), Metadata(), "shed"))
        else:
            self._pod.calls.append(self)
            self._handler = self._pod.spawn(self._serve(method, requests))

    # The client's end.

    async def initial_metadata(self):
        await self._has_headers.wait()
        return self._headers

    async def __aiter__(self):
        while (response := await self._responses.get()) is not None:
            if isinstance(response, BaseException):
                raise response
            yield response

    def cancel(self):
        self._end(asyncio.CancelledError())

    def lose_connection(self):
        self._end(AioRpcError(grpc.StatusCode.UNAVAILABLE, Metadata(), Metadata(), "reset"))

    # The server's end.

    def invocation_metadata(self):
        return self._metadata

    def peer(self):
        return self._channel.name

    def done(self):
        return self._is_done

    async def send_initial_metadata(self, headers):
        self._headers = Metadata(*headers)
        self._has_headers.set()

    async def write(self, response):
        await self._channel.network.delay()
        self._responses.put_nowait(response)

    async def abort(self, code, details, trailers):
        self._handler = None
        self._end(AioRpcError(code, self._headers, Metadata(*trailers), details))
        raise Aborted

    async def _serve(self, method, requests):
        await self._channel.network.delay()
        if method == "Encode":  # The gateway serializes these itself.
            requests = (EncodeRequest.FromString(request) async for request in requests)
        with contextlib.suppress(Aborted):
            if response := await getattr(self._pod.servicer, method)(requests, self):
                await self.write(response)
            self._handler = None
            self._end(None)

    def _end(self, status):
        if self._is_done:
            return
        self._is_done = True
        self._has_headers.set()
        self._responses.put_nowait(status)
        if self._pod and self in self._pod.calls:
            self._pod.calls.remove(self)
        if self._handler:
            self._handler.cancel()
