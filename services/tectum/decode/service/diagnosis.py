"""For a waiting request: what it needs, what is free, and who holds the rest.

This reads the engine from outside its thread, so that it works while a step is stuck. It changes
nothing, and a reading that a step disturbs is simply taken again.
"""

import functools
import heapq
from collections.abc import Callable, Mapping

from tectum.decode.engine.engine import Engine
from tectum.decode.engine.request import Request, RequestStatus
from tectum.decode.engine.wait_reasons import WaitReason

_HOLDERS_NAMED = 3
_TRIES = 3


class Diagnosis:
    """Make one for each report. It finds each resource's holders once, for all who wait on it."""

    def __init__(self, engine: Engine, name_of: Callable[[int], str]) -> None:
        self._engine = engine
        self._name_of = name_of
        self._holders = functools.cache(self._find_holders)

    def explain(self, request_id: int, reason: WaitReason) -> str:
        for _ in range(_TRIES):
            try:
                if request := self._engine.request(request_id):
                    return self._explain(request, reason)
            except (RuntimeError, LookupError):  # A step changed a collection that was being read.
                continue
        return "it is changing state"

    def _explain(self, request: Request, reason: WaitReason) -> str:
        engine, limits = self._engine, self._engine.config.limits
        match reason:
            case WaitReason.KV_BLOCKS:
                needed = max(1, engine.kv.blocks_to_catch_up(request))
                free = engine.kv.pool.available
                lack = f"it needs {needed} KV blocks, {free} of {limits.num_blocks} are free"
            case WaitReason.EMBEDDING_WINDOW:
                unit = engine.window.next_unreserved(request)
                needed = unit.nbytes if unit else 0
                size = engine.window.capacity
                free = size - engine.window.used
                lack = f"it needs {needed} bytes of the window, {free} of {size} are free"
            case WaitReason.TOKEN_BUDGET:
                lack = f"a step's {limits.max_num_batched_tokens} tokens are all taken"
            case WaitReason.SEQ_SLOTS:
                lack = f"it needs one of a step's {limits.seq_slots} sequences"
            case WaitReason.LORA_SLOTS:
                lack = f"a step's {engine.config.max_loras} adapters are all taken"
            case WaitReason.ENCODER:
                asked = engine.window.awaited_by(request)
                return f"it has asked for {asked} of the {len(request.units)} units in its prompt"
            case WaitReason.SHARED_PREFIX:
                return "an earlier request is computing the prefix that they share"
            case WaitReason.GRAMMAR:
                return (
                    f"its grammar of {len(request.sampling.grammar)} characters is being compiled"
                )
            case WaitReason.CLIENT:
                return f"its client has left {engine.config.max_unread_tokens} tokens unread"
        return f"{lack}, and {self._holders(reason)}"

    def _find_holders(self, reason: WaitReason) -> str:
        held = {request: amount for request, amount in self._holdings(reason).items() if amount}
        if not held:
            return "nobody holds any"
        largest = heapq.nlargest(_HOLDERS_NAMED, held, key=lambda request: held[request])
        parts = [f"{self._name_of(request.id)} holds {held[request]}" for request in largest]
        if others := len(held) - len(largest):
            parts.append(f"{others} others hold the rest")
        return ", ".join(parts)

    def _holdings(self, reason: WaitReason) -> Mapping[Request, int]:
        engine = self._engine
        match reason:
            case WaitReason.KV_BLOCKS:
                resident = (r for r in engine.requests if r.status is not RequestStatus.SWAPPED)
                return {request: len(engine.kv.blocks_of(request)) for request in resident}
            case WaitReason.EMBEDDING_WINDOW:
                return {request: engine.window.held_by(request) for request in engine.requests}
            case WaitReason.TOKEN_BUDGET:
                return {
                    r: sum(c.num_tokens for c in chunks) for r, chunks in engine.running.items()
                }
            case WaitReason.SEQ_SLOTS:
                return {request: len(chunks) for request, chunks in engine.running.items()}
        return {request: 1 for request in engine.running if request.plan.adapter}
