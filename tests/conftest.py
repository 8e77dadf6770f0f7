# Tectum's own start-up hides these two from transformers unless they are already imported, and
# the tests need transformers' models and processors.
import torch  # noqa: F401
import torchvision  # noqa: F401

# isort: split
import pytest

from tests.support import tiny_models
from tests.support.server import serving


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory):
    return tiny_models.smolvlm(tmp_path_factory.mktemp("tiny-vlm"))


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return tiny_models.llama(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def tiny_server(tiny_vlm):
    flags = ["--served-model-name=tiny", "--max-model-len=2048", "--max-request-bytes=16MiB"]
    with serving(tiny_vlm, *flags) as server:
        yield server
