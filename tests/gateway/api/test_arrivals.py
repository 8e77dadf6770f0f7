import asyncio
from types import SimpleNamespace

from tectum.gateway.api.arrivals import ArrivingMessages
from tectum.runtime.errors import Overloaded


def test_grpc_messages_that_never_finish_arriving_are_ended_before_memory_runs_out():
    memory = SimpleNamespace(is_over=lambda _: True)

    async def never():
        await asyncio.Event().wait()
        yield b""

    async def whole():
        yield b"short"

    async def run():
        arriving = ArrivingMessages(memory, 2**30)
        reads = [arriving.wait_for(anext(messages(), None)) for messages in (never, never, whole)]
        return await asyncio.gather(*reads, return_exceptions=True)

    *slow, short = asyncio.run(run())
    assert ([type(error) for error in slow], short) == ([Overloaded] * 2, b"short")
