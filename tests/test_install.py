"""Installs as a user would, in an environment of its own."""

import subprocess
import sys

import pytest
from PIL import Image
from skimage import data

from tectum.runtime.settings import DEFAULT_MODEL
from tests.support.media import image_part, user
from tests.support.server import ROOT, serving

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_command_answers_on_the_cpp_back_end(environment, tmp_path, source):
    package = f"git+file://{ROOT}"
    if source == "wheel":  # Built from the sdist, so that both are checked.
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
        (package,) = tmp_path.glob("*.whl")
    pip = [environment / "bin/pip", "--quiet"]
    subprocess.run([*pip, "uninstall", "--yes", "tectum"], check=True)
    subprocess.run([*pip, "install", "-c", ROOT / "constraints.txt", package], check=True)
    assert not list(environment.glob("lib/*/site-packages/torchvision"))

    question = user(image_part(Image.fromarray(data.chelsea())), "What animal is this?")
    with serving(DEFAULT_MODEL, program=environment / "bin/tectum", cwd=tmp_path) as server:
        assert "cat" in server.chat(question, max_tokens=20).text.lower()
        assert server.log.count("back end: cpu (C++") == 2
