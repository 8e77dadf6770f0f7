"""From flags and a model's shape to the engine's limits, refusing what could never work."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace

from tectum.decode.engine.config import EngineConfig, SpeculativeConfig
from tectum.protocol.limits import DecodeLimits
from tectum.runtime.errors import StartupError
from tectum.runtime.flag_types import AUTO_LENGTH
from tectum.runtime.settings import Settings
from tectum.runtime.sizes import format_bytes
from tectum.runtime.speculative_flag import speculative_numbers

DEFAULT_WINDOW_BYTES = 64 * 2**20
_DEFAULT_CONTEXTS = 16
_PREFILL_STEP_SECONDS_ON_A_CPU = 0.04
_SNAPSHOTS_PER_CONTEXT = 3  # After a system prompt, an image and a question.
# Up to about this many rows, a step takes far less than their number times a step of one.
_CHEAP_ROWS_ON_A_CPU, _CHEAP_ROWS_ON_A_GPU = 16, 64
# A wrong guess costs a whole pass on a GPU, whose step that ran ahead is thrown away, and with a
# recurrent state, which is computed again. There a match must be longer by this many tokens.
_CAUTION_OF_A_PASS = 4


def engine_config(
    settings: Settings,
    *,
    max_positions: int,
    block_bytes: int,
    window_bytes: int,
    memory: int,
    with_groups: Callable[[DecodeLimits], DecodeLimits],
    longest_span: int = 0,
    on_gpu: bool = False,
) -> EngineConfig:
    """`memory` is the host's, or on a GPU the room that is left for the cache.

    `with_groups` is the model's `KvLayout.with_groups`, and `longest_span` its largest unit's rows.
    """
    is_auto = settings.max_model_len == AUTO_LENGTH
    max_model_len = max_positions if is_auto else settings.max_model_len or max_positions
    if max_model_len > max_positions:
        raise StartupError(
            f"--max-model-len is {max_model_len}, but the model has {max_positions} positions"
        )
    limits = with_groups(
        DecodeLimits(
            max_model_len=max_model_len,
            max_num_seqs=settings.max_num_seqs,
            max_num_batched_tokens=settings.max_num_batched_tokens or (8192 if on_gpu else 512),
            block_size=settings.block_size,
            num_blocks=0,
            window_bytes=window_bytes,
        )
    )

    def blocks_for_context(tokens: int) -> int:
        return limits.blocks_for_sequences(0, tokens, 1, longest_span)

    context_bytes = blocks_for_context(max_model_len) * block_bytes
    with_snapshots = context_bytes + _SNAPSHOTS_PER_CONTEXT * limits.state_blocks * block_bytes
    cache_bytes = settings.kv_cache_memory_bytes or (
        memory if on_gpu else min(_DEFAULT_CONTEXTS * with_snapshots, memory // 4)
    )
    if cache_bytes > memory:
        raise StartupError(
            f"--kv-cache-memory-bytes is {format_bytes(cache_bytes)}, but this process may use "
            f"{format_bytes(memory)} of memory"
        )
    num_blocks = cache_bytes // block_bytes
    fits = bisect_right(range(1, max_model_len + 1), num_blocks, key=blocks_for_context)
    if is_auto and fits > 0:
        max_model_len = fits
    if fits < max_model_len:
        remedy = f"--kv-cache-memory-bytes to {format_bytes(context_bytes)}"
        if on_gpu and not settings.kv_cache_memory_bytes:
            remedy = "--gpu-memory-utilization or --tensor-parallel-size"
        if fits:
            remedy += f", or lower --max-model-len to {fits} or auto"
        beside = " beside a sequence's recurrent state" if limits.state_blocks else ""
        raise StartupError(
            f"a KV cache of {format_bytes(cache_bytes)} holds {fits} tokens{beside}, fewer than "
            f"one context of {max_model_len}: raise {remedy}"
        )
    prefill_step_seconds = settings.prefill_step_seconds
    if prefill_step_seconds is None:
        prefill_step_seconds = 0 if on_gpu else _PREFILL_STEP_SECONDS_ON_A_CPU
    return EngineConfig(
        replace(limits, max_model_len=max_model_len, num_blocks=num_blocks),
        num_swap_blocks=int(settings.swap_space * 2**30) // block_bytes,
        max_queued_requests=settings.max_queued_requests,
        max_queued_bytes=settings.max_queued_bytes,
        max_wait=settings.max_wait,
        max_loras=settings.max_loras,
        speculative=_speculative_config(settings, limits, on_gpu=on_gpu),
        prefill_step_seconds=prefill_step_seconds,
    )


def _speculative_config(
    settings: Settings, limits: DecodeLimits, *, on_gpu: bool
) -> SpeculativeConfig | None:
    numbers = speculative_numbers(settings.speculative_config, on_gpu=on_gpu)
    if numbers is None:
        return None
    cheap_rows = _CHEAP_ROWS_ON_A_GPU if on_gpu else _CHEAP_ROWS_ON_A_CPU
    return SpeculativeConfig(
        **numbers,
        max_step_rows=max(cheap_rows, 1 + numbers["num_speculative_tokens"]),
        caution=_CAUTION_OF_A_PASS if on_gpu or limits.state_blocks else 0,
    )
