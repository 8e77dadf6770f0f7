"""`tectum gateway`"""

import asyncio
import logging
import statistics
from collections.abc import Mapping
from typing import Any

from tectum.gateway.api.admission import Admission
from tectum.gateway.api.calls import Calls
from tectum.gateway.api.grpc.servicer import SERVICE_NAME, InferenceServicer
from tectum.gateway.api.openai.routes import add_routes
from tectum.gateway.fleet.membership import Fleet, Tier
from tectum.gateway.gateway import Gateway
from tectum.gateway.metrics import GatewayMetrics
from tectum.gateway.prompt.builder import PromptBuilder
from tectum.gateway.prompt.sampling_defaults import SamplingDefaults
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import Model
from tectum.runtime.errors import StartupError
from tectum.runtime.service import Service
from tectum.runtime.settings import Settings
from tectum.runtime.threads import in_daemon_thread

logger = logging.getLogger(__name__)


async def serve(service: Service) -> None:
    settings = service.settings
    if bool(settings.discovery) == bool(settings.decode):
        raise StartupError("a gateway needs either --decode HOST:PORT or --discovery kubernetes")
    model, prompt_builder = await in_daemon_thread(lambda: _load(settings), "load")
    if model.family.takes_media and not (settings.encoder or settings.discovery):
        logger.warning("there is no --encoder, so only text will be served")
    policy = SamplingDefaults(model.checkpoint, prompt_builder, settings)
    if policy.defaults:
        logger.info("sampling defaults (--generation-config): %s", policy.defaults)

    fleet = Fleet(settings, model.checkpoint.config_digest())
    admission = Admission(
        settings, lambda: sum(pod.limits.seq_slots for pod in fleet.decoders.loaded())
    )
    calls = Calls(settings, admission, GatewayMetrics(service.metrics))
    _export(service, calls, fleet, model.family.takes_media)
    gateway = Gateway(settings, prompt_builder, policy, fleet, calls)
    add_routes(service.http, gateway)
    InferenceServicer(gateway).add_to(service.grpc)
    if settings.include_metrics:  # Under `serve`, restarting the gateway restarts them all.
        service.problem = fleet.reported_problem
    service.loaded(SERVICE_NAME)
    logger.info("listening; ready as soon as its pods are")
    await asyncio.gather(
        _find_pods(settings, fleet), _follow_fleet(service, fleet), calls.stalls.run()
    )


def _load(settings: Settings) -> tuple[Model, PromptBuilder]:
    logger.info("loading the tokenizer")
    model = Model(Checkpoint.of(settings, with_weights=False))
    return model, PromptBuilder(model, settings)


async def _find_pods(settings: Settings, fleet: Fleet) -> None:
    def update(listing: Mapping[str, Mapping[str, bool]]) -> None:
        fleet.update(fleet.encoders, listing["encoder"])
        fleet.update(fleet.decoders, listing["decode"])

    def discover() -> None:
        from tectum.gateway.fleet.discovery import (
            Discovery,  # The kubernetes client is slow to import.
        )

        Discovery(settings, lambda listing: loop.call_soon_threadsafe(update, listing)).run()

    loop = asyncio.get_running_loop()
    if settings.discovery:
        await in_daemon_thread(discover, "discovery")
    update(
        {
            "encoder": dict.fromkeys(settings.encoder, True),
            "decode": dict.fromkeys(settings.decode, True),
        }
    )


async def _follow_fleet(service: Service, fleet: Fleet) -> None:
    while await fleet.changed.wait():
        fleet.changed.clear()
        await service.set_ready(fleet.ready)


def _export(service: Service, calls: Calls, fleet: Fleet, takes_media: bool) -> None:
    metrics, admission = service.metrics, calls.admission
    metrics.gauge("tectum_gateway_requests", "Open API calls.", lambda: admission.requests)
    metrics.gauge("tectum_gateway_request_bytes", "Their size together.", lambda: admission.bytes)
    calls.stalls.export(
        metrics, "tectum_gateway_stalled_requests", "Calls that are stalled before decode."
    )
    # A text-only model has no encoder tier to be empty.
    tiers: list[Tier[Any]] = [fleet.decoders, *[fleet.encoders] * takes_media]
    metrics.gauges(
        "tectum_pods_ready",
        "Pods that this gateway can give work to.",
        "tier",
        lambda: {tier.name: sum(not pod.problem for pod in tier.available()) for tier in tiers},
    )
    if not service.settings.include_metrics:  # Or decode's own are on the same page.
        metrics.vllm_gauges(
            service.settings.model_names[0],
            waiting=lambda: admission.requests - calls.running,
            running=lambda: calls.running,
            kv_usage=lambda: statistics.fmean(
                [p.kv_usage for p in fleet.decoders.available()] or [0]
            ),
        )
