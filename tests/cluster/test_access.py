"""API keys, TLS outside, and mutual TLS inside."""

import os
import ssl
import subprocess

import grpc
import httpx
import openai
import pytest
import trustme
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

import tectum
from tectum.runtime.tls import INTERNAL_NAME
from tectum.v1.decode_pb2 import DecodeServiceDescribeRequest
from tectum.v1.decode_pb2_grpc import DecodeServiceStub
from tests.support.certificates import write_internal_set, write_set
from tests.support.media import picture, user
from tests.support.server import TECTUM, Server, eventually

AUTHORITY = trustme.CA()
TRUST = grpc.ssl_channel_credentials(AUTHORITY.cert_pem.bytes())


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    public, internal = (
        write_set(AUTHORITY, folder / "public", "127.0.0.1"),
        write_internal_set(AUTHORITY, folder / "internal"),
    )
    flags = [
        f"--ssl-certfile={public}/tls.crt",
        f"--ssl-keyfile={public}/tls.key",
        f"--internal-tls-dir={internal}",
    ]
    with Server(
        "serve", tiny("qwen2_vl"), *flags, "--max-connection-age=1", "--api-key", "first", "second"
    ) as server:
        server.authority, server.url = public / "ca.crt", f"https://127.0.0.1:{server.port}"
        server.http = httpx.Client(
            base_url=server.url,
            verify=ssl.create_default_context(cafile=server.authority),
            trust_env=False,
        )
        eventually(lambda: "ready in" in server.log)
        yield server


def test_a_client_with_a_key_is_served_over_tls(server):
    with tectum.Client(server.address, api_key="second", credentials=TRUST) as client:
        assert (
            client.chat([{"role": "user", "content": [picture(0)]}], tectum.SamplingParams())
            .outputs[0]
            .token_ids
        )
    assert (
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="first", http_client=server.http)
        .models.list()
        .data
    )
    assert not any("first" in " ".join(child.cmdline()) for child in server.children().values())


@pytest.mark.parametrize("key", [None, "wrong", "firs", "first,second"])
def test_a_wrong_or_missing_key_is_refused_everywhere_but_at_the_probes(server, key):
    headers = {"authorization": f"Bearer {key}"} if key else {}
    for method, path in [
        ("GET", "/v1/models"),
        ("POST", "/v1/chat/completions"),
        ("POST", "/tokenize"),
        ("GET", "/version"),
    ]:
        response = server.http.request(
            method, path, json={"messages": [user("Hi")]}, headers=headers
        )
        assert (response.status_code, response.json()["error"]["type"]) == (
            401,
            "authentication_error",
        )
    assert {server.status_of(path) for path in ("/healthz", "/readyz", "/metrics")} == {200}
    with tectum.Client(server.address, api_key=key, credentials=TRUST) as client:
        for call in (client.models, lambda: client.generate("Hi"), lambda: client.upload(b"file")):
            with pytest.raises(tectum.Unauthenticated, match="--api-key"):
                call()
    with grpc.secure_channel(server.address, TRUST) as channel:
        assert HealthStub(channel).Check(HealthCheckRequest()).status == 1


def test_status_needs_the_key_too(server):
    command = [TECTUM, "status", f"--grpc-port={server.grpc_port}", f"--ca-cert={server.authority}"]
    assert "UNAUTHENTICATED" in subprocess.run(command, capture_output=True, text=True).stderr
    assert "Nothing is waiting" in subprocess.check_output(
        command, text=True, env=os.environ | {"TECTUM_API_KEY": "first"}
    )


def test_under_mutual_tls_only_a_certificate_of_the_same_authority_gets_in(server):
    (port,) = [
        a.partition("=")[2]
        for a in server.children()["decode"].cmdline()
        if a.startswith("--grpc-port")
    ]

    def gets_in(issuer, secure=True):
        certificate = issuer and issuer.issue_cert(INTERNAL_NAME)
        pair = (
            (certificate.private_key_pem.bytes(), certificate.cert_chain_pems[0].bytes())
            if issuer
            else ()
        )
        credentials = grpc.ssl_channel_credentials(AUTHORITY.cert_pem.bytes(), *pair)
        address, name = f"127.0.0.1:{port}", [("grpc.ssl_target_name_override", INTERNAL_NAME)]
        with (
            grpc.secure_channel(address, credentials, name)
            if secure
            else grpc.insecure_channel(address) as channel
        ):
            return (
                not DecodeServiceStub(channel)
                .Describe.future(DecodeServiceDescribeRequest())
                .exception()
            )

    assert [
        gets_in(AUTHORITY),
        gets_in(None),
        gets_in(trustme.CA()),
        gets_in(None, secure=False),
    ] == [True, False, False, False]


def test_connections_age_out_without_cutting_a_stream(server):
    with tectum.Client(server.address, api_key="first", credentials=TRUST) as client:
        states = []
        client._channel.subscribe(states.append)
        stream = client.stream_chat(
            [user("Hi")], tectum.SamplingParams(max_tokens=3000, logprobs=20, ignore_eos=True)
        )
        next(stream)
        eventually(lambda: grpc.ChannelConnectivity.READY in states[:-1])
        assert len(list(stream)) == 2999
    eventually(lambda: server.http.get("/readyz").headers.get("connection") == "close")
