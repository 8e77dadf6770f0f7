"""Runs a prompt only so that its prefix is cached for the requests that will extend it."""

from dataclasses import replace

import numpy as np

from tectum.gateway.generation.failover import RunningRequest
from tectum.protocol import wire
from tectum.protocol.plan import Plan
from tectum.runtime.arithmetic import round_up
from tectum.v1.decode_pb2 import DecodeServiceGenerateResponse as FromDecode


def up_to_last_unit(plan: Plan, block_size: int) -> Plan:
    """The plan as far as later prompts share it, with filler to the end of that KV block.

    Only full blocks are cached. Where an image's tokens attend both ways, a later prompt needs the
    block in which the image ends, or it must compute the whole image again.
    """
    if not plan.spans:
        return plan
    end = plan.spans[-1].end
    filler = (0, round_up(end + 1, block_size) - end - 1)
    # A snapshot is of use only here, and before the first image for when the window has hopped.
    points = [point for point in plan.branch_points if point <= plan.spans[0].start or point == end]
    return replace(
        plan,
        token_ids=np.pad(plan.token_ids[: end + 1], filler, mode="edge"),
        positions=np.pad(plan.positions[:, : end + 1], ((0, 0), filler), mode="edge"),
        branch_points=tuple(points),
    )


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
