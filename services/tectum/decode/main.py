"""`tectum decode`"""

import asyncio
import logging

from tectum.decode import sizing
from tectum.decode.engine import EngineConfig, Runner
from tectum.decode.events import Event
from tectum.decode.grammars import GrammarCompiler
from tectum.decode.loop import EngineLoop
from tectum.decode.servicer import DecodeServicer
from tectum.models.checkpoint import Checkpoint
from tectum.models.registry import Model
from tectum.runtime.errors import StartupError
from tectum.runtime.host import usable_memory
from tectum.runtime.service import Service
from tectum.runtime.settings import Settings
from tectum.runtime.threads import in_daemon_thread
from tectum.v1 import decode_pb2_grpc
from tectum.v1.common_pb2 import ModelIdentity

logger = logging.getLogger(__name__)


async def serve(service: Service) -> None:
    model, identity, config, runner = await in_daemon_thread(
        lambda: _load(service.settings), "load"
    )
    loop = EngineLoop(config, runner, service.metrics, service.watchdog)
    limits, engine = config.limits, loop.engine
    grammars = GrammarCompiler(model.checkpoint, model.spec.decoder.vocab_size)
    servicer = DecodeServicer(service, loop, model.spec, identity, grammars)
    servicer.stalls.export(
        service.metrics,
        "tectum_stalled_requests",
        "Requests that have not advanced for --stall-after.",
    )
    service.metrics.vllm_gauges(
        service.settings.model_names[0],
        waiting=lambda: max(0, engine.live_count - len(engine.running)),
        running=lambda: len(engine.running),
        kv_usage=lambda: engine.kv.pool.usage,
    )
    decode_pb2_grpc.add_DecodeServiceServicer_to_server(servicer, service.grpc)
    service.loaded("tectum.v1.DecodeService")
    await service.set_ready(True)
    tokens = limits.num_blocks * limits.block_size
    logger.info("ready: a context of %d tokens, and a KV cache of %d", limits.max_model_len, tokens)

    event_loop = asyncio.get_running_loop()

    def publish(events: list[Event]) -> None:
        event_loop.call_soon_threadsafe(servicer.dispatch, events)

    await asyncio.gather(
        in_daemon_thread(lambda: loop.run(publish), "engine"), servicer.stalls.run()
    )


def _load(settings: Settings) -> tuple[Model, ModelIdentity, EngineConfig, Runner]:
    logger.info("loading the language model")
    model = Model(Checkpoint.of(settings, with_weights=True))
    # torch comes in only now: after the ports are open, and after transformers has looked for it.
    from tectum.decode.kv_memory import KvMemory, block_bytes
    from tectum.decode.runner import ModelRunner
    from tectum.models.compute import open_weights, size_for_units

    loader, identity = open_weights(model, settings)
    try:
        bytes_per_block = block_bytes(model.spec.decoder, loader.backend, settings.block_size)
    except ValueError as error:
        raise StartupError(f"--block-size is {settings.block_size}, but {error}") from None
    window_bytes = size_for_units(
        model,
        identity.dtype,
        settings.embedding_window_bytes,
        sizing.DEFAULT_WINDOW_BYTES,
        "--embedding-window-bytes",
    )
    config = sizing.engine_config(
        settings,
        max_positions=model.spec.decoder.max_positions,
        block_bytes=bytes_per_block,
        window_bytes=window_bytes,
        memory=usable_memory(),
        cross_packing=model.spec.decoder.cross_packing,
    )
    with loader.adapting(settings.adapters, settings.max_lora_rank):
        decoder = model.load_decoder(loader)
    memory = KvMemory(
        decoder.spec,
        loader.backend,
        settings.block_size,
        config.limits.num_blocks,
        config.num_swap_blocks,
    )
    return model, identity, config, ModelRunner(decoder, memory)
