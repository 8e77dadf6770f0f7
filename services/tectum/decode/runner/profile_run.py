"""The dummy step by which a GPU's peak memory is measured, before the KV cache is sized."""

import itertools

import numpy as np

from tectum.decode.engine.runner_api import (
    RunnerInput,
    SamplingState,
    SequenceInput,
    StateTables,
    WindowTable,
)
from tectum.decode.runner.executor import Executor
from tectum.decode.runner.kv_layout import KvLayout
from tectum.decode.runner.kv_tensors import KvTensors
from tectum.decode.runner.model_runner import ModelRunner
from tectum.models.layers.decoder import Decoder
from tectum.protocol.sampling import Sampling
from tectum.runtime.arithmetic import ceil_div

# It needs a sort for top-p, a softmax for logprobs, and a copy for the logits processors.
_COSTLIEST_SAMPLING = Sampling(
    max_tokens=1, top_p=0.5, top_logprobs=1, min_tokens=1, stop_token_ids=frozenset([0])
)


def profile_run(decoder: Decoder, layout: KvLayout, max_tokens: int, max_num_seqs: int) -> None:
    """Run the largest step that the scheduler may ask for."""
    num_seqs = min(max_num_seqs, max_tokens)
    length = min(ceil_div(max_tokens, num_seqs), decoder.spec.max_positions)
    blocks, pages = itertools.count(), ceil_div(length, layout.block_size)
    # The sequences can share blocks, because they all write the same values.
    block_table = tuple(itertools.islice(blocks, pages))
    window_table = tuple(itertools.islice(blocks, pages * layout.sliding_blocks))
    target = tuple(itertools.islice(blocks, layout.state_blocks))
    state = SamplingState(
        _COSTLIEST_SAMPLING, choice=0, position=length, prompt_token_ids=np.zeros(length, np.int32)
    )
    inputs: list[RunnerInput] = [
        SequenceInput(
            request_id=number,
            start=0,
            token_ids=(0,) * length,
            positions=(tuple(range(length)),) * decoder.spec.position_axes,
            block_table=block_table,
            window=WindowTable(0, window_table) if window_table else None,
            state=StateTables((), target) if target else None,
            sample=state,
        )
        for number in range(num_seqs)
    ]
    kv_cache = KvTensors(layout, next(blocks))
    ModelRunner(Executor(decoder, kv_cache)).execute_model(inputs)
