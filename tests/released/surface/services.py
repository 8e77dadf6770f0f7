"""The three running services: their metrics, and the gRPC methods that they answer."""

import contextlib
from dataclasses import dataclass

import grpc
import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import TECTUM, Server, eventually

STANDARD_METHODS = [
    "/grpc.health.v1.Health/Check",
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
]
_KEY = "some-key"
_AUTHORIZATION = {"authorization": f"Bearer {_KEY}"}
# It prints every part of a request, so that a part that is dropped changes the prompt.
_TEMPLATE = """\
{{ greeting }}
{%- if tools %}Write <tool_call> to call {{ tools | tojson }}{% endif %}
{%- for message in messages %}
{{ message.role }} {{ message.name }} {{ message.tool_call_id }} {{ message.tool_calls }}:
{%- if message.content is string %}{{ message.content }}{% else %}
{%- for part in message.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}
{%- endif %}<end_of_utterance>
{%- endfor %}
{%- if add_generation_prompt %}assistant:{% endif %}"""


@dataclass(frozen=True)
class Endpoints:
    url: str
    grpc_address: str


@contextlib.contextmanager
def second_gateway(server, model, program=TECTUM):
    """A gateway with a key on the pods of a `tectum serve`. Its /metrics has only its own."""
    links = [f"--{pod.role}={pod.address}" for pod in server.status() if pod.role != "gateway"]
    flags = ["--served-model-name=tiny", f"--api-key={_KEY}", f"--chat-template={_TEMPLATE}"]
    with Server("gateway", model, *links, *flags, program=program) as gateway:
        gateway.http.headers.update(_AUTHORIZATION)
        gateway.wait_until_ready()
        eventually(lambda: gateway.metrics()["tectum_pods_ready:encoder"])
        yield gateway


def endpoints(server, gateway):
    found = {"gateway": Endpoints(gateway.url, gateway.address)}
    for pod in server.status():
        if pod.role != "gateway":
            sockets = server.children()[pod.role].net_connections()
            ports = {s.laddr.port for s in sockets if s.status == psutil.CONN_LISTEN}
            (http_port,) = ports - {int(pod.address.rpartition(":")[2])}
            found[pod.role] = Endpoints(f"http://127.0.0.1:{http_port}", pod.address)
    return found


def probes(service):
    return {
        path: httpx.get(service.url + path, trust_env=False, timeout=60).status_code
        for path in ("/health", "/healthz", "/readyz", "/metrics")
    }


def metrics(service):
    """Each metric's type, and each label's values. A histogram's buckets may be changed."""
    page = httpx.get(f"{service.url}/metrics", trust_env=False, timeout=60).text
    described = {}
    for family in text_string_to_metric_families(page):
        labels = {}
        for sample in family.samples:
            for label, value in sample.labels.items():
                if label != "le":
                    labels.setdefault(label, set()).add(value)
        described[family.name] = {
            "type": family.type,
            "samples": sorted({sample.name for sample in family.samples}),
            "labels": {label: sorted(values) for label, values in labels.items()},
        }
    return described


def answered_methods(service, methods):
    """Those of `methods` that answer an empty message, or refuse it for what it says."""
    unserved = (grpc.StatusCode.UNIMPLEMENTED, grpc.StatusCode.UNAVAILABLE)
    answered = []
    with grpc.insecure_channel(service.grpc_address) as channel:
        for method in methods:
            call = channel.stream_stream(method)(iter([b""]), 60, tuple(_AUTHORIZATION.items()))
            try:
                next(call, None)
            except grpc.RpcError as error:
                if error.code() in unserved:
                    continue
            call.cancel()
            answered.append(method)
    return answered
