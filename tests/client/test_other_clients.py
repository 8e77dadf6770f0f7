"""Programs that know nothing of Tectum's Python."""

import json
import shutil
import subprocess
import sysconfig
import venv

import pytest

from tests.support.media import user
from tests.support.server import ROOT
from tests.support.tools import run


def test_a_node_client_made_from_the_proto_streams_cancels_and_reads_an_error(
    tiny_server, tmp_path
):
    folder = shutil.copytree(ROOT / "tests/client/node", tmp_path / "node")
    shutil.copy(ROOT / "protos/tectum/v1/inference.proto", folder)
    run("npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", cwd=folder)
    with tiny_server.counting() as rise:
        results = json.loads(
            run("node", "client.js", "inference.proto", tiny_server.address, cwd=folder)
        )
        tiny_server.wait_until_nothing_is_held()
    assert results["streamed"] == {"text": tiny_server.chat(user("Hello")).text}
    assert (results["cancelled"]["code"], rise["tectum_requests_ended_total:CANCELLED"]) == (
        "CANCELLED",
        1,
    )
    assert results["refused"]["code"] == "NOT_FOUND"
    assert "'other' is not served" in results["refused"]["details"]


@pytest.mark.slow
def test_guidellm_runs_unchanged(tiny_server, tiny_vlm, tmp_path):
    # It has pins of its own, so it gets an environment that falls back on ours.
    venv.create(tmp_path / "venv")
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "ours.pth").write_text(sysconfig.get_path("purelib"))
    python = tmp_path / "venv/bin/python"
    subprocess.run([python, "-m", "pip", "install", "--quiet", "guidellm==0.8.1"], check=True)
    options = {
        "backend": f"kind=openai_http,target={tiny_server.url}",
        "profile": "kind=concurrent,streams=4",
        "constraint": "kind=max_requests,count=20",
        "tokenizer": f"kind=huggingface_auto,model={tiny_vlm}",
        "data": "kind=synthetic_text,prompt_tokens=32,output_tokens=16",
        "output": "kind=json,path=report.json",
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    with tiny_server.counting() as rise:
        subprocess.run([python.with_name("guidellm"), "run", *flags], cwd=tmp_path, check=True)
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    totals = benchmark["metrics"]["request_totals"]
    assert (totals["successful"], totals["errored"]) == (20, 0)
    assert rise["tectum_tokens_total:completion"] == 20 * 16
