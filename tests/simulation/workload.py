"""One seed's configuration and requests. Sizes are tiny, so that every limit is hit often."""

from dataclasses import dataclass, replace

import numpy as np

from tectum.decode.engine.config import EngineConfig, SpeculativeConfig
from tectum.encoder.cache import CacheConfig
from tectum.protocol.limits import DecodeLimits, blocks_for_states
from tectum.protocol.place import Place
from tectum.protocol.plan import OPEN_END, Plan, Span, Unit
from tectum.protocol.sampling import Sampling
from tectum.runtime.arithmetic import ceil_div
from tests.simulation.fake_model import (
    BREAKS_FORWARD,
    BREAKS_SAMPLING,
    MEDIA_TOKEN,
    VOCABULARY,
    answer_alone,
    cross_spans,
)

LARGEST_UNIT_BYTES = 9
LARGEST_UNIT_ROWS = 9
# Longer than any run, so that a stall shows as a stall and not as a tidy timeout.
NEVER = 1e9


@dataclass(frozen=True)
class SimulatedRequest:
    place: Place
    plan: Plan
    sampling: Sampling
    resumed: dict  # Tokens that another pod generated, by choice.

    @property
    def poisoned(self):
        return bool(np.isin(self.plan.token_ids, [BREAKS_FORWARD, BREAKS_SAMPLING]).any())


def engine_config(rng):
    block_size = rng.choice([1, 2, 3, 4, 8])
    max_model_len = rng.choice([24, 40, 64])
    state_blocks = rng.choice([0, 0, 1, 3])
    for_states = blocks_for_states(state_blocks, rng.choice([1, 1, 3, 10]))
    limits = DecodeLimits(
        max_model_len=max_model_len,
        max_num_seqs=rng.choice([1, 2, 3, 4, 16, 16]),
        max_num_batched_tokens=rng.choice([1, 3, 5, 8, 16, 64]),
        block_size=block_size,
        num_blocks=ceil_div(max_model_len, block_size)
        + for_states
        + rng.choice([0, 0, 0, 1, 3, 30]),
        window_bytes=rng.choice([7, 9, 9, 12, 20, 100]),
        cross_packing=rng.choice([1, 2]),
        state_blocks=state_blocks,
    )
    return EngineConfig(
        limits,
        num_swap_blocks=rng.choice([0, 0, 4, 12, 100]),
        max_queued_requests=rng.choice([3, 100, 100, 100]),
        max_queued_bytes=rng.choice([1000, 10**6, 10**6, 10**6]),
        max_wait=rng.choice([2.5, NEVER]),
        max_loras=rng.choice([1, 2]),
        max_unread_tokens=rng.choice([1, 4, 1000]),
    )


def with_other_attention(rng, config):
    """In some seeds, sliding layers or units that attend both ways, in the place of any state."""
    if rng.random() < 0.6:
        return config
    window = rng.choice([0, 1, 2, 5, 5, 8, 8, 13])
    limits = replace(
        config.limits,
        state_blocks=0,
        sliding_window=window,
        sliding_blocks=rng.choice([1, 3]) if window else 0,
        bidirectional_spans=not window or rng.random() < 0.6,
    )
    # As little as start-up allows, or a little more.
    blocks = limits.blocks_for_sequences(0, limits.max_model_len, 1, LARGEST_UNIT_ROWS)
    blocks += rng.choice([0, 0, 0, 1, 3, 30]) * (1 + limits.sliding_blocks)
    return replace(config, limits=replace(limits, num_blocks=blocks))


def with_speculation(rng, config):
    if rng.random() < 0.3:
        return config
    shortest = rng.choice([1, 1, 2])
    speculative = SpeculativeConfig(
        num_speculative_tokens=rng.choice([1, 3, 9]),
        prompt_lookup_min=shortest,
        prompt_lookup_max=shortest + rng.choice([0, 2]),
        max_step_rows=rng.choice([4, 100, 100]),
    )
    return replace(config, speculative=speculative)


def cache_config(rng):
    return CacheConfig(
        capacity=LARGEST_UNIT_BYTES + rng.choice([0, 3, 15, 200]),
        lease_seconds=rng.choice([1.0, 3.0]),
        max_leases=rng.choice([3, 1000, 1000]),
        max_in_progress=rng.choice([1, 4]),
        max_asks_per_gateway=rng.choice([1, 4]),
    )


def jobs(rng, limits):
    units = [
        Unit(b"unit %d" % i, rng.randint(1, LARGEST_UNIT_ROWS), rng.randint(1, LARGEST_UNIT_BYTES))
        for i in range(rng.randint(1, 6))
    ]
    axes = rng.choice([1, 3])
    tenants, shared_calls = rng.choice([[""], ["a", "a", "b"]]), rng.choice([[], ["many prompts"]])
    prompts, made, arrival = [[]], [], 0.0
    for _ in range(rng.randint(3, 10)):
        # Building on earlier prompts gives the prefix cache something to find, and to get wrong.
        earlier = rng.choice(prompts)
        pieces = earlier[: rng.choice([len(earlier), rng.randint(0, len(earlier))])]
        if rng.random() < 0.2:
            pieces = [rng.choice(units) if isinstance(p, Unit) else p for p in pieces]
        for _ in range(rng.randint(0 if pieces else 1, 4)):
            text = [rng.randrange(VOCABULARY) for _ in range(rng.randint(1, 5))]
            pieces += [rng.choice(units)] if rng.random() < 0.45 else text
        prompts.append(pieces)
        if rng.random() < 0.04:
            pieces = [*pieces, rng.choice([BREAKS_FORWARD, BREAKS_SAMPLING])]
        plan = _plan(rng, pieces, units, axes)
        n = min(rng.choice([1, 1, 1, 2, 3]), limits.seq_slots + (rng.random() < 0.1))
        sampling = Sampling(
            max_tokens=min(rng.choice([1, 3, 8, 20]), limits.default_max_tokens(plan, n)),
            n=n,
            temperature=len(made) % 2,
            seed=rng.randrange(3),
            stop_token_ids=frozenset(rng.choice([[], [0]])),
            use_beam_search=(beams := rng.random() < 0.15),
            repetition_penalty=rng.choice([1.0, 1.0, 2.0]),
            grammar="grammar" * (rng.random() < 0.15 and not beams),
            prompt_logprobs=0 if rng.random() < 0.1 else None,
        )
        if rng.random() < 0.3 and plan.token_ids[-1] <= MEDIA_TOKEN:  # A later one may go on.
            answer = answer_alone(plan, sampling, limits)[0]
            prompts.append(pieces + [chosen.token.id for chosen in answer])
        arrival += rng.choice([0, 0, 0.01, 0.05, 0.3])
        resumed = _begun_elsewhere(rng, plan, sampling, limits) if rng.random() < 0.2 else {}
        priority = rng.choice([0, 0, 0, -1, -2, 1])
        call = rng.choice([f"call {len(made)}", *shared_calls])
        place = Place(arrival, priority, rng.choice(tenants), call)
        made.append(SimulatedRequest(place, plan, sampling, resumed))
    return made


def _begun_elsewhere(rng, plan, sampling, limits):
    poisoned = plan.token_ids[-1] > MEDIA_TOKEN
    if sampling.use_beam_search or sampling.prompt_logprobs is not None or poisoned:
        return {}
    count, answer = rng.randint(1, 9), answer_alone(plan, sampling, limits)
    return {
        c: [t.token.id for t in tokens[:count]]
        for c, tokens in answer.items()
        if len(tokens) > count
    }


def _plan(rng, pieces, units, axes):
    token_ids, positions, spans = [], [], []
    stride = rng.choice([1, 1, 1, 2])
    for piece in pieces:
        rows = piece.rows if isinstance(piece, Unit) else 1
        if isinstance(piece, Unit):
            spans.append(Span(len(token_ids), piece))
        token_ids += [MEDIA_TOKEN if isinstance(piece, Unit) else piece] * rows
        start = max(positions[-1]) + 1 if positions else 0
        positions += [[start + i * stride // (a + 1) for a in range(axes)] for i in range(rows)]
    points = {span.end for span in spans} | {rng.randint(1, len(token_ids)) for _ in range(3)}
    return Plan(
        np.array(token_ids, dtype=np.int32),
        np.array(positions, dtype=np.int32).T,
        tuple(spans),
        cross_spans=cross_spans(*rng.choices(units, k=rng.choice([0, 0, 0, 0, 0, 1, 2]))),
        adapter=rng.choice(["", "", "", "", "a", "b", "c"]),
        cache_salt=rng.choice([b"", b"", b"", b"", b"salt"]),
        branch_points=tuple(point for point in sorted({*points, OPEN_END}) if rng.random() < 0.7),
    )
