"""Asks an encoder on the same GPU for its peak memory, which the KV cache must leave free."""

import logging
import time
from collections.abc import Callable

import grpc
from prometheus_client.parser import text_string_to_metric_families

from tectum.runtime import rpc
from tectum.runtime.errors import StartupError
from tectum.runtime.http_get import http_get
from tectum.runtime.settings import Settings
from tectum.v1.encoder_pb2 import EncoderServiceDescribeRequest
from tectum.v1.encoder_pb2_grpc import EncoderServiceStub

logger = logging.getLogger(__name__)

_METRIC = "tectum_encoder_gpu_peak_bytes"
_CALL_SECONDS = 2
_POLL_SECONDS = 0.2


class _NoEncoder(Exception):
    """Nothing answered, or what answered is not an encoder. The message says which."""


def encoder_peak_bytes(settings: Settings) -> int:
    """Blocks until the encoder has loaded. It is 0 if no encoder shares the GPU."""
    timeout = settings.shared_gpu_timeout
    if address := settings.shares_gpu_with_grpc:
        with rpc.blocking_internal_channel(address, settings) as channel:
            stub = EncoderServiceStub(channel)
            return _wait(lambda: _ask_over_grpc(stub), address, "--shares-gpu-with-grpc", timeout)
    if http_address := settings.shares_gpu_with:
        return _wait(
            lambda: _ask_over_http(http_address), http_address, "--shares-gpu-with", timeout
        )
    return 0


def _wait(ask: Callable[[], int | None], address: str, flag: str, timeout: float) -> int:
    """`ask` returns None while the encoder is loading. Only silence counts towards the timeout."""
    logger.info("waiting for the encoder at %s to measure its peak on the GPU", address)
    last_answer = time.monotonic()
    while True:
        try:
            peak = ask()
        except _NoEncoder as error:
            if time.monotonic() - last_answer >= timeout:
                raise StartupError(
                    f"no encoder has answered at {address} ({flag}) for {timeout:g} s "
                    f"(--shared-gpu-timeout): {error}"
                ) from None
        else:
            if peak is not None:
                return peak
            last_answer = time.monotonic()
        time.sleep(_POLL_SECONDS)


def _ask_over_grpc(encoder: EncoderServiceStub) -> int | None:
    # Only a gateway may release an encoder that was started with --await-gateway.
    request = EncoderServiceDescribeRequest(may_serve=False)
    try:
        description = encoder.Describe(request, _CALL_SECONDS)
    except grpc.RpcError as status:
        if status.details() == rpc.STILL_LOADING:
            return None
        raise _NoEncoder(f"{status.code().name}: {status.details()}") from None
    if not description.HasField("gpu_peak_bytes"):
        raise StartupError(
            "the encoder at --shares-gpu-with-grpc is too old to give its peak over gRPC; "
            "give its HTTP address to --shares-gpu-with instead"
        )
    return description.gpu_peak_bytes


def _ask_over_http(address: str) -> int | None:
    if http_get(address, "/healthz") is None:
        raise _NoEncoder("/healthz gives no good answer")
    # An encoder exports the metric before it turns ready, so readiness must be read first.
    was_ready = http_get(address, "/readyz") is not None
    page = http_get(address, "/metrics")
    if page is None:
        raise _NoEncoder("/metrics gives no good answer")
    try:
        for family in text_string_to_metric_families(page.decode()):
            if family.name == _METRIC:
                return int(family.samples[0].value)
    except ValueError as error:
        raise _NoEncoder(f"/metrics cannot be parsed: {error}") from None
    if was_ready:
        raise _NoEncoder(f"/metrics has no {_METRIC}")
    return None
