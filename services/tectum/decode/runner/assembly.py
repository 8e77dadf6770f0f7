"""From a loaded decoder to an executor, with a KV cache that fits."""

import torch

from tectum.decode.engine.engine import EngineConfig
from tectum.decode.engine.request import Request
from tectum.decode.engine.step import Chunk
from tectum.decode.runner.executor import Executor
from tectum.decode.runner.graphs import DecodeGraphs
from tectum.decode.runner.kv_tensors import KvTensors
from tectum.decode.runner.model_runner import ModelRunner
from tectum.decode.runner.run_ahead import SPARE_BLOCKS
from tectum.models.layers.decoder import Decoder
from tectum.protocol.limits import DecodeLimits
from tectum.protocol.plan import Plan, consecutive_positions
from tectum.protocol.sampling import Sampling
from tectum.runtime.arithmetic import ceil_div


def assemble(decoder: Decoder, config: EngineConfig, *, eager: bool) -> Executor:
    limits, on_device = config.limits, decoder.backend.is_asynchronous
    blocks = limits.num_blocks + SPARE_BLOCKS * on_device
    memory = KvTensors(decoder, limits.block_size, blocks, config.num_swap_blocks)
    if eager:
        return Executor(decoder, memory)
    graphs = DecodeGraphs(
        decoder, memory, limits.seq_slots, ceil_div(limits.max_model_len, limits.block_size)
    )
    if (
        decoder.backend.device.type == "cuda"
    ):  # Capturing is slow, so no request should wait for it.
        with torch.inference_mode():
            graphs.capture_all()
    return Executor(decoder, memory, graphs)


def profile_run(decoder: Decoder, tokens: int, sequences: int, block_size: int) -> None:
    """Run the largest step, with the costliest sampling, so that its memory can be measured."""
    sequences = min(sequences, tokens)
    length = min(ceil_div(tokens, sequences), decoder.spec.max_positions)
    blocks = ceil_div(length, block_size)
    limits = DecodeLimits(length, sequences, tokens, block_size, blocks, 0)
    positions = consecutive_positions(length).repeat(decoder.spec.position_axes, axis=0)
    plan = Plan(positions[0] * 0, positions)
    sampling = Sampling(1, top_p=0.5, top_logprobs=1, min_tokens=1, stop_token_ids=frozenset([0]))
    request = Request(0, plan, sampling, 0, limits)
    (sequence,) = request.sequences
    sequence.block_table = [*range(blocks)]  # All write the same values to the same slots.
    chunks = [Chunk(request, sequence, 0, length, samples=True) for _ in range(sequences)]
    ModelRunner(Executor(decoder, KvTensors(decoder, block_size, blocks, 0))).forward(chunks)
