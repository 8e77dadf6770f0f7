"""Loads one rank of the decode service. Every rank runs this, and comes to the same limits."""

import gc
import logging
import sys
from dataclasses import dataclass

from tectum.decode.engine.config import EngineConfig
from tectum.decode.runner import sizing
from tectum.decode.runner.dummy_steps import profile_run, warm_up
from tectum.decode.runner.executor import Executor, build_executor
from tectum.decode.runner.kv_layout import KvLayout
from tectum.decode.runner.leader import join_ranks
from tectum.decode.runner.shared_gpu import encoder_peak_bytes
from tectum.models.layers.decoder import Decoder
from tectum.models.layers.ranks import Ranks
from tectum.models.loading import gpu_memory
from tectum.models.loading.weights import open_weights, size_for_units
from tectum.models.registry import RegisteredModel
from tectum.runtime.errors import StartupError
from tectum.runtime.host import usable_memory
from tectum.runtime.settings import Settings
from tectum.v1.common_pb2 import ModelIdentity

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedRank:
    identity: ModelIdentity
    config: EngineConfig
    executor: Executor


def load_rank(
    model: RegisteredModel, settings: Settings, ranks: Ranks, rendezvous_file: str = ""
) -> LoadedRank:
    loader, identity = open_weights(model, settings, ranks)
    spec, device = model.spec.decoder, loader.backend.device
    fp8 = settings.kv_cache_dtype != "auto"
    layout = KvLayout(spec, loader.backend, settings.block_size, ranks, fp8=fp8)
    longest_span = model.spec.media.largest_unit_rows if model.spec.media else 0
    try:
        bytes_per_block = layout.block_bytes
    except ValueError as error:
        raise StartupError(f"--block-size is {settings.block_size}, but {error}") from None
    window_bytes = size_for_units(
        model,
        identity.dtype,
        settings.embedding_window_bytes,
        sizing.DEFAULT_WINDOW_BYTES,
        "--embedding-window-bytes",
    )

    def size(memory: int) -> EngineConfig:
        return sizing.engine_config(
            settings,
            max_positions=spec.max_positions,
            block_bytes=bytes_per_block,
            window_bytes=window_bytes,
            memory=memory,
            with_groups=layout.with_groups,
            longest_span=longest_span,
            on_gpu=device.type == "cuda",
        )

    # Flags that cannot work are refused now, before the long load. On a GPU, the room for the cache
    # is known only afterwards, so until then it counts as unlimited.
    config = size(sys.maxsize if device.type == "cuda" else usable_memory() // ranks.count)
    with loader.adapting(settings.adapters, settings.max_lora_rank):
        decoder = model.load_decoder(loader)
    if ranks.count > 1:
        join_ranks(ranks, device, rendezvous_file)
    eager = settings.enforce_eager and loader.backend.is_asynchronous
    if settings.enforce_eager and not eager and ranks.rank == 0:
        logger.info("--enforce-eager is not needed: the model runs on the CPU")
    if device.type == "cuda":
        overrun = longest_span if config.limits.bidirectional_spans else 0
        profile_run(decoder, layout, config.limits, overrun, eager=eager)
        gc.collect()  # Its graphs refer to themselves, and hold memory that the real ones can use.
        config = size(_room_on_gpu(decoder, settings) - layout.spare_blocks * bytes_per_block)
    executor = build_executor(decoder, layout, config.limits, config.num_swap_blocks, eager=eager)
    if device.type == "cuda":
        logger.info("compiling kernels and capturing CUDA graphs")
        warm_up(executor, config.limits)
    return LoadedRank(identity, config, executor)


def _room_on_gpu(decoder: Decoder, settings: Settings) -> int:
    """The bytes that every rank can give to the KV cache: vLLM's determine_available_memory."""
    ranks, device = decoder.ranks, decoder.backend.device
    encoder_peak = encoder_peak_bytes(settings) if ranks.rank == 0 else 0
    utilization = 1 if settings.kv_cache_memory_bytes else settings.gpu_memory_utilization
    return ranks.all_reduce_min(gpu_memory.bytes_left(device, utilization, encoder_peak), device)
