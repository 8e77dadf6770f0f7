"""`tectum gateway`"""

import logging

from tectum.gateway.fleet import Fleet
from tectum.gateway.gateway import Gateway
from tectum.gateway.grpc_api import InferenceServicer
from tectum.gateway.openai.routes import add_routes
from tectum.gateway.prompts import TextPrompter, load_prompter
from tectum.models.checkpoint import Checkpoint
from tectum.models.registry import Model
from tectum.runtime.errors import StartupError
from tectum.runtime.metrics import Metrics
from tectum.runtime.service import Service
from tectum.runtime.settings import Settings
from tectum.runtime.threads import in_daemon_thread
from tectum.v1 import inference_pb2_grpc

logger = logging.getLogger(__name__)


async def serve(service: Service) -> None:
    settings = service.settings
    if not settings.decode:
        raise StartupError("a gateway needs at least one --decode HOST:PORT")
    model, prompter = await in_daemon_thread(lambda: _load(settings), "load")
    if model.family.takes_media and not settings.encoder:
        logger.warning("there is no --encoder, so only text will be served")

    fleet = Fleet(settings, model.checkpoint.config_digest())
    gateway = Gateway(settings, prompter, fleet)
    _export(service.metrics, gateway)
    add_routes(service.http, gateway)
    servicer = InferenceServicer(gateway)
    inference_pb2_grpc.add_InferenceServiceServicer_to_server(servicer, service.grpc)
    await service.start("tectum.v1.InferenceService")
    logger.info("listening; ready as soon as its pods are")
    await fleet.watch(lambda: service.set_ready(fleet.ready))


def _load(settings: Settings) -> tuple[Model, TextPrompter]:
    logger.info("loading the tokenizer")
    model = Model(Checkpoint.find(settings.model, with_weights=False))
    return model, load_prompter(model, settings)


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
