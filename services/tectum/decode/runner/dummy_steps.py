"""Steps of made-up requests, by which a GPU's memory is measured and its kernels are compiled."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tectum.decode.engine.runner_api import (
    CrossKeys,
    CrossKeysInput,
    RunnerInput,
    SamplingState,
    SequenceInput,
    StateTables,
    WindowTable,
)
from tectum.decode.runner.executor import Executor, build_executor
from tectum.decode.runner.kv_layout import KvLayout
from tectum.decode.runner.model_runner import ModelRunner
from tectum.models.layers.decoder import Decoder
from tectum.protocol.limits import DecodeLimits
from tectum.protocol.plan import OPEN_END, CrossSpan, Unit
from tectum.protocol.sampling import Sampling
from tectum.runtime.arithmetic import ceil_div

# It needs counts for a penalty, a softmax for logprobs, and copies for min_tokens.
_COSTLIEST_SAMPLING = Sampling(
    max_tokens=1,
    top_p=0.5,
    top_logprobs=1,
    repetition_penalty=2,
    min_tokens=1,
    stop_token_ids=frozenset([0]),
)


def profile_run(
    decoder: Decoder, layout: KvLayout, limits: DecodeLimits, overrun: int, *, eager: bool
) -> None:
    """Run the largest step that the scheduler may ask for, and capture the largest graphs.

    torch keeps the memory that they took, and the real cache is sized by what is left.
    """
    max_tokens = limits.max_num_batched_tokens + overrun
    length = min(ceil_div(max_tokens, limits.seq_slots), limits.max_model_len)
    few_blocks = replace(limits, num_blocks=1 + layout.sliding_blocks + layout.state_blocks)
    executor = build_executor(decoder, layout, few_blocks, eager=eager)
    executor.capture_graphs(only_largest=True)
    runner = ModelRunner(executor)
    for adapter in _kinds_of_adapter(decoder):
        runner.execute_model(_dummy_step(executor, [length] * limits.seq_slots, adapter))


def warm_up(executor: Executor, limits: DecodeLimits) -> None:
    """Capture every graph and launch every variant of a kernel, so that no request waits for one.

    It runs on the real cache, which must not be in use yet.
    """
    executor.capture_graphs()
    runner, decoder = ModelRunner(executor), executor.decoder
    for lengths in _shapes_of_step(limits):
        for adapter in _kinds_of_adapter(decoder):
            runner.execute_model(_dummy_step(executor, lengths, adapter))
            if decoder.cross_layers:
                runner.execute_model(_dummy_step(executor, lengths, adapter, has_cross_keys=True))


def _shapes_of_step(limits: DecodeLimits) -> Iterator[list[int]]:
    """The rows of each sequence. Kernels choose their tiles by a step's rows, in these ranges."""
    max_tokens = limits.max_num_batched_tokens
    sizes = {size << doublings for size in (1, 384) for doublings in range(max_tokens.bit_length())}
    for rows in sorted({min(size, max_tokens) for size in sizes}):
        if rows < 2 * limits.seq_slots:
            yield [1] * min(rows, limits.seq_slots)
        if rows > 1:
            prefills = min(ceil_div(rows, limits.max_model_len), limits.seq_slots)
            length = min(rows // prefills, limits.max_model_len)
            yield [length] * prefills
            if prefills < limits.seq_slots and length > 2:
                yield [1, length - 1, *[length] * (prefills - 1)]


def _kinds_of_adapter(decoder: Decoder) -> list[str]:
    """No adapter, any one that leaves the experts alone, and each one that changes them."""
    others = [name for name in decoder.adapter_ids if name not in decoder.expert_adapters]
    return ["", *others[:1], *decoder.expert_adapters]


def _dummy_step(
    executor: Executor, lengths: Sequence[int], adapter: str, *, has_cross_keys: bool = False
) -> list[RunnerInput]:
    """All of its rows share the first few blocks, since nothing reads what comes of them."""
    layout, spec = executor.kv_cache.layout, executor.decoder.spec
    blocks = itertools.count(1)
    window_entry = tuple(itertools.islice(blocks, layout.sliding_blocks))
    state = tuple(itertools.islice(blocks, layout.state_blocks))
    inputs: list[RunnerInput] = []
    cross_keys: tuple[CrossKeys, ...] = ()
    if has_cross_keys:
        rows = sum(lengths)
        unit = Unit(b"", rows, rows * spec.hidden_size * layout.backend.dtype.itemsize)
        table = (0,) * ceil_div(rows, layout.block_size)
        inputs.append(CrossKeysInput(unit, bytearray(unit.nbytes), table, adapter))
        cross_keys = (CrossKeys(CrossSpan(0, OPEN_END, rows, unit), table),)
    for length in lengths:
        pages = ceil_div(length, layout.block_size)
        inputs.append(
            SequenceInput(
                start=0,
                token_ids=(0,) * length,
                positions=(tuple(range(length)),) * spec.position_axes,
                block_table=(0,) * pages,
                adapter=adapter,
                cross_keys=cross_keys,
                window=WindowTable(0, window_entry * pages) if window_entry else None,
                state=StateTables((), state) if state else None,
                sample=SamplingState(_COSTLIEST_SAMPLING, 0, length, np.zeros(length, np.int32)),
            )
        )
    return inputs
