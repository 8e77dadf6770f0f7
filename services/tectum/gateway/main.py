"""`tectum gateway`"""

import logging

from tectum.gateway.fleet import Fleet
from tectum.gateway.gateway import Gateway
from tectum.gateway.grpc_api.servicer import SERVICE_NAME, InferenceServicer
from tectum.gateway.openai.routes import add_routes
from tectum.gateway.prompts import Prompter
from tectum.gateway.sampling import SamplingPolicy
from tectum.models.checkpoint import Checkpoint
from tectum.models.registry import Model
from tectum.runtime.errors import StartupError
from tectum.runtime.metrics import Metrics
from tectum.runtime.service import Service
from tectum.runtime.settings import Settings
from tectum.runtime.threads import in_daemon_thread

logger = logging.getLogger(__name__)


async def serve(service: Service) -> None:
    settings = service.settings
    if not settings.decode:
        raise StartupError("a gateway needs at least one --decode HOST:PORT")
    model, prompter = await in_daemon_thread(lambda: _load(settings), "load")
    if model.family.takes_media and not settings.encoder:
        logger.warning("there is no --encoder, so only text will be served")

    fleet = Fleet(settings, model.checkpoint.config_digest())
    policy = SamplingPolicy(model.checkpoint, prompter, settings)
    if policy.defaults:
        logger.info("sampling defaults (--generation-config): %s", policy.defaults)
    gateway = Gateway(settings, prompter, policy, fleet)
    _export(service.metrics, gateway)
    add_routes(service.http, gateway)
    InferenceServicer(gateway).add_to(service.grpc)
    await service.start(SERVICE_NAME)
    logger.info("listening; ready as soon as its pods are")
    await fleet.watch(lambda: service.set_ready(fleet.ready))


def _load(settings: Settings) -> tuple[Model, Prompter]:
    logger.info("loading the tokenizer")
    model = Model(Checkpoint.of(settings, with_weights=False))
    return model, Prompter(model, settings)


def _export(metrics: Metrics, gateway: Gateway) -> None:
    admission = gateway.admission
    metrics.gauge("tectum_gateway_requests", "Open API calls.", lambda: admission.requests)
    metrics.gauge("tectum_gateway_request_bytes", "Their size together.", lambda: admission.bytes)
    metrics.counters(
        "tectum_requests_ended_total",
        "API calls that have ended, by gRPC status code.",
        "code",
        lambda: gateway.endings,
    )
