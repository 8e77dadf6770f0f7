"""The chart, installed by Helm in a real control plane. The tests run in order, on one release."""

import contextlib
import json
import secrets
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest
import trustme
import yaml

from tectum import Client, SamplingParams
from tectum.gateway.fleet.discovery import Discovery
from tectum.runtime.settings import Settings
from tests.cluster.control_plane import ControlPlane
from tests.cluster.kubelet import Kubelet
from tests.cluster.service_proxy import service_proxy
from tests.support import tiny_families
from tests.support.certificates import write_internal_set
from tests.support.media import image_part, picture, user, video_part
from tests.support.server import ROOT, eventually
from tests.support.tools import tool

CHART, NAMESPACE, SERVICE, KEY = ROOT / "helm/tectum", "serving", "127.0.1.1", "the-key"
COMPONENTS = ("gateway", "encoder", "decode")
QUESTION = user(image_part(picture(0)), video_part([picture(1), picture(2)]), "What happens?")
VALUES = {
    "model": {
        "name": "/models/old",
        "servedName": "tiny",
        "offline": True,
        "volume": {"persistentVolumeClaim": {"claimName": "models"}},
    },
    "secrets": {"apiKeys": "keys", "internalTls": "internal"},
    "drain": {"seconds": 60, "delay": 1},
    "gateway": {"replicas": 1},
}


@pytest.fixture(scope="module")
def cluster(tiny, tmp_path_factory):
    tool("helm")
    folder = tmp_path_factory.mktemp("cluster")
    shutil.copytree(tiny("qwen2_vl"), folder / "models/old")
    tiny_families.retrain(shutil.copytree(tiny("qwen2_vl"), folder / "models/new"))
    (folder / "values.yaml").write_text(yaml.dump(VALUES))
    with contextlib.ExitStack() as stack:
        plane = stack.enter_context(ControlPlane(folder)).start()

        def kubectl(*arguments, **options):
            return plane.run("kubectl", f"--namespace={NAMESPACE}", *arguments, **options)

        def helm(*arguments):
            return plane.run("helm", f"--namespace={NAMESPACE}", *arguments, "--timeout=240s")

        kubectl("create", "namespace", NAMESPACE)
        kubectl("label", "namespace", NAMESPACE, "pod-security.kubernetes.io/enforce=restricted")
        kubectl("create", "secret", "generic", "keys", f"--from-literal=keys={KEY},another")
        kubectl(
            "create",
            "secret",
            "generic",
            "internal",
            f"--from-file={write_internal_set(trustme.CA(), folder / 'tls')}",
        )
        kubelet = stack.enter_context(
            Kubelet(
                plane,
                NAMESPACE,
                {"models": folder / "models"},
                {f"tectum.{NAMESPACE}.svc": SERVICE},
            )
        )
        for port in (8000, 50051):
            stack.enter_context(
                service_proxy(
                    SERVICE, port, lambda: kubelet.serving("gateway") + kubelet.serving("colocated")
                )
            )
        notes = helm("install", "tectum", CHART, f"--values={folder / 'values.yaml'}", "--wait")
        yield SimpleNamespace(plane=plane, kubelet=kubelet, kubectl=kubectl, helm=helm, notes=notes)


def over_http(http, tokens=8):
    body = {
        "messages": [QUESTION],
        "temperature": 0,
        "max_tokens": tokens,
        "ignore_eos": True,
        "return_token_ids": True,
        "cache_salt": secrets.token_hex(),
    }
    response = http.post(
        f"http://{SERVICE}:8000/v1/chat/completions",
        json=body,
        headers={"authorization": f"Bearer {KEY}"},
    )
    assert response.status_code == 200, response.text
    return tuple(response.json()["choices"][0]["token_ids"])


def over_grpc(client, tokens):
    sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    return tuple(
        client.chat([QUESTION], sampling, cache_salt=secrets.token_hex()).outputs[0].token_ids
    )


def ask(tokens=8):
    with httpx.Client(timeout=120, trust_env=False) as http:
        return over_http(http, tokens)


@contextlib.contextmanager
def under_load(tokens=64):
    """Yields the set of answers. Each client keeps its connection, and never retries."""
    answers, stop = set(), threading.Event()

    def keep_asking(ask, client):
        with client:
            while not stop.wait(0.3):
                answers.add(ask(client, tokens))

    with ThreadPoolExecutor(2) as threads:
        clients = {
            over_http: httpx.Client(timeout=120, trust_env=False),
            over_grpc: Client(f"{SERVICE}:50051", api_key=KEY),
        }
        running = [threads.submit(keep_asking, *pair) for pair in clients.items()]
        try:
            yield answers
        finally:
            stop.set()
    for client in running:
        client.result()


def change(cluster, *command, replicas):
    """Run Helm, wait until the old pods are gone, and return the components that were replaced."""
    before = {pod for pod in cluster.kubelet.pods.values() if pod.process.poll() is None}
    cluster.helm(*command, "--wait")
    eventually(
        lambda: (
            len(
                json.loads(
                    cluster.kubectl("get", "pods", "-l", "app.kubernetes.io/component", "-o=json")
                )["items"]
            )
            == replicas
        )
    )
    assert {pod.restarts for pod in cluster.kubelet.pods.values()} == {0}
    assert {pod.process.poll() for pod in before} <= {None, 0}
    return sorted(pod.component for pod in before if pod.process.poll() == 0)


def upgrade(cluster, *settings, replicas):
    return change(
        cluster,
        "upgrade",
        "tectum",
        CHART,
        "--reuse-values",
        *(f"--set={s}" for s in settings),
        replicas=replicas,
    )


def work_done(pod):
    name = {
        "encoder": 'tectum_encoder_units_total{outcome="miss"}',
        "decode": "tectum_step_tokens_sum",
    }[pod.component]
    return (
        f"\n{name} 0.0\n"
        not in httpx.get(f"http://{pod.address}:8000/metrics", trust_env=False).text
    )


def test_it_installs_under_the_restricted_profile_and_answers_about_an_image(cluster):
    assert len(ask()) == 8
    assert "port-forward service/tectum" in cluster.notes
    assert "Phase:          Succeeded" in cluster.helm("test", "tectum")
    refused = cluster.kubectl("run", "root", "--image=none", check=False)
    assert "violates PodSecurity" in refused.stderr


def test_the_gateways_account_can_only_list_and_watch_pods(cluster):
    def can(verb, resource):
        account = f"--as=system:serviceaccount:{NAMESPACE}:tectum-gateway"
        return (
            cluster.kubectl("auth", "can-i", verb, resource, account, check=False).returncode == 0
        )

    asked = [("list", "pods"), ("watch", "pods"), ("delete", "pods"), ("get", "secrets")]
    assert [can(*question) for question in asked] == [True, True, False, False]


def test_an_upgrade_to_new_weights_and_a_rollback_fail_no_request(cluster):
    old = ask(64)
    with under_load() as answers:
        assert upgrade(cluster, "model.name=/models/new", replicas=3) == sorted(COMPONENTS)
        new = ask(64)
        assert change(cluster, "rollback", "tectum", replicas=3) == sorted(COMPONENTS)
    # An encoder of one set of weights with a decoder of the other would give a third answer.
    assert old == ask(64) != new
    assert answers == {old, new}


def test_scaling_up_while_the_api_server_has_been_away_brings_new_pods_into_use(cluster):
    cluster.plane.api_server.kill()
    (gateway,) = cluster.kubelet.serving("gateway")
    eventually(lambda: "the known ones stay in use" in gateway.log.read_text())
    assert ask()
    cluster.plane.start_api_server()
    assert upgrade(cluster, *(f"{name}.replicas=2" for name in COMPONENTS), replicas=6) == []
    pods = cluster.kubelet.serving("encoder") + cluster.kubelet.serving("decode")
    assert len(pods) == 4
    eventually(lambda: ask() and all(map(work_done, pods)))


@pytest.mark.slow
def test_rolling_two_replicas_with_no_surge_fails_no_request(cluster):
    no_surge = [
        f"{name}.rollingUpdate.{setting}"
        for name in COMPONENTS
        for setting in ("maxSurge=0", "maxUnavailable=1")
    ]
    assert upgrade(cluster, *no_surge, replicas=6) == []
    with under_load() as answers:
        assert upgrade(cluster, "logFormat=text", replicas=6) == sorted(COMPONENTS * 2)
        assert change(cluster, "rollback", "tectum", replicas=6) == sorted(COMPONENTS * 2)
    assert answers == {ask(64)}


def test_discovery_lists_again_when_its_watch_has_expired(cluster, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(cluster.plane.kubeconfig))
    monkeypatch.setattr("tectum.gateway.fleet.discovery._WATCH_SECONDS", 1)
    listings = []
    discovery = Discovery(Settings(discovery_namespace=NAMESPACE), listings.append)
    discovery._resource_version = "1"  # From before the API server was restarted.
    discovery.follow()
    assert not listings
    discovery.follow()
    assert listings[-1] == {
        name: {f"{pod.address}:50051": True for pod in cluster.kubelet.serving(name)}
        for name in COMPONENTS[1:]
    }


def test_the_colocated_mode_answers_alike(cluster):
    expected = ask()
    upgrade(cluster, "mode=colocated", "secrets.internalTls=", replicas=1)
    assert ask() == expected
