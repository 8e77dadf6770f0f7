"""What the chart renders."""

import json
import re
import subprocess
import sys

import pytest
import yaml

from tectum.cli.flags import read_settings
from tectum.cli.main import build_parser
from tests.support.server import ROOT
from tests.support.tools import run, tool

CHART = ROOT / "helm/tectum"
EVERYTHING = """tls.secret=tls,tls.privateCa=true,secrets.hubToken=hub,gateway.autoscaling.kind=hpa
    ingress.enabled=true,ingress.host=a.example.com,inferencePool.endpointPicker=picker"""


def render(*flags):
    return [
        item for item in yaml.safe_load_all(run("helm", "template", "r", CHART, *flags)) if item
    ]


def of_kind(items, kind):
    return {
        item["metadata"]["name"].removeprefix("r-tectum-"): item
        for item in items
        if item["kind"] == kind
    }


def test_by_default_nothing_needs_an_add_on():
    assert {item["kind"] for item in render()} == {
        "Deployment",
        "PodDisruptionBudget",
        "Service",
        "NetworkPolicy",
        "ServiceAccount",
        "Role",
        "RoleBinding",
        "Pod",
    }


def test_every_option_renders_and_every_argument_is_a_real_flag():
    items = render(
        f"--values={ROOT / 'k8s/examples/production.yaml'}",
        *(f"--set={line}" for line in EVERYTHING.split()),
    )
    added = {item["kind"] for item in items} - {item["kind"] for item in render()}
    assert added == {
        "HorizontalPodAutoscaler",
        "ScaledObject",
        "PodMonitor",
        "PrometheusRule",
        "ConfigMap",
        "Ingress",
        "HTTPRoute",
        "GRPCRoute",
        "InferencePool",
    }
    assert [*map(json.loads, of_kind(items, "ConfigMap")["dashboards"]["data"].values())]
    assert of_kind(items, "PrometheusRule")["r-tectum"]["spec"] == yaml.safe_load(
        (CHART / "files/alerts.yaml").read_text()
    )
    deployments = of_kind(items, "Deployment").values()
    assert not any("replicas" in deployment["spec"] for deployment in deployments)
    for pod in [*(d["spec"]["template"] for d in deployments), *of_kind(items, "Pod").values()]:
        (container,) = pod["spec"]["containers"]
        assert (
            pod["spec"]["enableServiceLinks"],
            container["securityContext"]["readOnlyRootFilesystem"],
        ) == (False, True)
        build_parser().parse_args(container["args"])


def test_only_the_gateway_and_decode_reach_the_internal_grpc_ports():
    def allowed(policy, port):
        (rule,) = [rule for rule in policy["spec"]["ingress"] if rule["ports"] == [{"port": port}]]
        return [
            peer["podSelector"]["matchLabels"]["app.kubernetes.io/component"]
            for peer in rule.get("from", ())
        ]

    policies = of_kind(render(), "NetworkPolicy")
    assert {name: allowed(policy, "grpc") for name, policy in policies.items()} == {
        "decode": ["gateway"],
        "encoder": ["gateway", "decode"],
    }
    assert [allowed(policy, "http") for policy in policies.values()] == [[], []]  # That is: anyone.


@pytest.mark.parametrize(
    "example", sorted((ROOT / "k8s/examples").iterdir()), ids=lambda path: path.stem
)
def test_each_example_renders(example):
    on_gpus = [f"--values={CHART / 'values-gpu.yaml'}"] * ("values-gpu" in example.read_text())
    assert of_kind(render(*on_gpus, f"--values={example}"), "Deployment")


@pytest.mark.parametrize(
    "setting",
    ["decode.replica=2", "mode=together", "drain.seconds=soon", "gateway.replicas=-1", "typo=1"],
)
def test_a_wrong_value_fails_the_install(setting):
    result = run("helm", "template", CHART, f"--set={setting}", check=False)
    assert (result.returncode, "specifications of the schema" in result.stderr) == (1, True)


def test_a_value_with_yaml_in_it_stays_text():
    name = 'a: "b"\n- c'
    decode = of_kind(render(f"--set-literal=model.servedName={name}"), "Deployment")["decode"]
    arguments = build_parser().parse_args(
        decode["spec"]["template"]["spec"]["containers"][0]["args"]
    )
    assert read_settings(arguments).model_names == (name,)


def test_the_generated_files_have_not_drifted():
    tool("helm")
    for command, file in [
        ([ROOT / "scripts/render_manifests.sh"], ROOT / "k8s/manifests/tectum.yaml"),
        ([sys.executable, ROOT / "scripts/values_schema.py"], CHART / "values.schema.json"),
    ]:
        assert subprocess.check_output(command, text=True) == file.read_text(), "run make generated"


def test_the_docs_describe_every_value():
    values, docs = (
        yaml.safe_load((CHART / "values.yaml").read_text()),
        (ROOT / "docs/kubernetes.md").read_text(),
    )
    for name in ("encoder", "decode", "colocated"):
        assert values.pop(name).keys() == values["gateway"].keys()
    values["COMPONENT"] = values.pop("gateway")
    paths = {
        f"{key}.{inner}" if inner else key
        for key, value in values.items()
        for inner in (value if isinstance(value, dict) else [""])
    }
    assert paths <= set(re.findall(r"`([\w.]+)`", docs))
