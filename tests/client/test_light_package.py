"""tectum-client, built and installed as a user would, in an environment with no compiler."""

import os
import subprocess
import sys
import tomllib

import pytest

from tectum.cli.console import printable
from tests.support.media import image_part, picture, user
from tests.support.pdfs import numbered_pdf
from tests.support.server import ROOT


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("light")
    # The wheel is built from the sdist, so that both are checked.
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT / "client"]
    subprocess.run(build, check=True)
    (wheel,) = folder.glob("*-py3-none-any.whl")
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    pip = [folder / "venv/bin/pip", "install", "--quiet", "--only-binary=:all:"]
    no_compiler = os.environ | {"PATH": str(folder / "venv/bin")}
    subprocess.run([*pip, "-c", ROOT / "constraints.txt", wheel], env=no_compiler, check=True)
    return folder / "venv"


@pytest.fixture
def run(environment, tiny_server, tmp_path):
    picture(0).save(tmp_path / "a.png")
    (tmp_path / "b.pdf").write_bytes(numbered_pdf(1))
    variables = {"TECTUM_PORT": tiny_server.port, "TECTUM_GRPC_PORT": tiny_server.grpc_port}
    env = {"PATH": str(environment / "bin")} | {k: str(v) for k, v in variables.items()}
    return lambda *words: subprocess.run(
        words, env=env, cwd=tmp_path, capture_output=True, text=True
    )


def test_the_whole_environment_is_under_150_megabytes(environment):
    assert sum(file.lstat().st_size for file in environment.rglob("*")) < 150e6


def test_the_client_and_each_command_get_an_answer(run, tiny_server):
    expected = tiny_server.chat(user(image_part(picture(0)), "What?")).text
    program = (
        "import sys, tectum\n"
        "question = [{'role': 'user', 'content': [tectum.Image('a.png'), 'What?']}]\n"
        "sampling = tectum.SamplingParams(max_tokens=8, temperature=0)\n"
        "print(ascii(tectum.Client(sys.argv[1]).chat(question, sampling).outputs[0].text))"
    )
    assert run("python", "-c", program, tiny_server.address).stdout == ascii(expected) + "\n"
    chat = run("tectum", "chat", "--image=a.png", "--max-tokens=8", "What?")
    assert chat.stdout == printable(expected.lstrip()) + "\n"
    batch = run("tectum", "batch", "a.png", "b.pdf", "t.csv", "--prompt=?", "--max-tokens=2")
    assert "2 answered" in batch.stderr
    assert "Nothing is waiting" in run("tectum", "status").stdout
    bench = run("tectum", "bench", f"--url={tiny_server.url}", "--requests=1", "--output-tokens=2")
    assert "Goodput" in bench.stdout
    assert run("tectum", "--version").stdout.startswith("tectum ")


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["tectum", "serve"], "uninstall it and install tectum"),
        (["python", "-c", "import tectum; tectum.LLM()"], "uninstall it and install tectum"),
        (["python", "-c", "import tectum; tectum.fetch_image('a.png')"], "tectum-client[images]"),
        (["tectum", "bench", "--workload=photo"], "tectum-client[bench]"),
        (["tectum", "watch", "a.png", "What?"], "tectum-client[watch]"),
    ],
)
def test_what_it_leaves_out_says_what_to_install(run, words, advice):
    assert advice in run(*words).stderr


def test_it_has_the_servers_version_and_requirements_and_the_server_never_asks_for_it():
    server, client = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "client")
    )
    extras = [need for needs in client["optional-dependencies"].values() for need in needs]
    assert client["version"] == server["version"]
    assert {*client["dependencies"], *extras} <= set(server["dependencies"])
    assert not [need for need in server["dependencies"] if need.startswith("tectum")]
