"""Runs a prompt only so that its prefix is cached for the requests that will extend it."""

from tectum.gateway.generation.failover import RunningRequest
from tectum.protocol import wire
from tectum.v1.decode_pb2 import DecodeServiceGenerateResponse as FromDecode


class Prefill(RunningRequest):
    """Decode samples one token, which is dropped. No client waits for it, so it is not timed."""

    _is_done = False

    @property
    def _needs_decode(self) -> bool:
        return not self._is_done

    async def run(self) -> None:
        media_debt = self._fleet.backlog.add(self._placement.prompt.plan.units, self._context.place)
        try:
            await self._run_with_failover()
        finally:
            self._fleet.backlog.remove(media_debt)

    async def _receive(self, response: FromDecode) -> None:
        self._is_done |= bool(response.tokens.tokens)

    def _receive_tokens(self, tokens: wire.TokenColumns) -> None:
        self._is_done = True
