"""The pods of one set of weights leave while a request is on its way to them."""

import contextlib
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from tests.support import tiny_families
from tests.support.forked import ForkedServer
from tests.support.media import image_part, picture, user
from tests.support.server import eventually, suspended

QUESTION = user(image_part(picture(0)), "What is this?")


@pytest.fixture(scope="module")
def new_pods(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny("qwen2_vl"), tmp_path_factory.mktemp("weights") / "new")
    tiny_families.retrain(folder)
    # The gateway prefers the longer context, so it keys each request for the old weights.
    with (
        ForkedServer("encoder", folder) as encoder,
        ForkedServer("decode", folder, "--max-model-len=512") as decode,
    ):
        yield {"encoder": encoder, "decode": decode}


@pytest.fixture
def fleet(tiny, new_pods):
    model = tiny("qwen2_vl")
    with contextlib.ExitStack() as stack:
        old = {name: stack.enter_context(ForkedServer(name, model)) for name in new_pods}
        flags = [f"--{name}={pod.address}" for name, pod in [*old.items(), *new_pods.items()]]
        gateway = stack.enter_context(ForkedServer("gateway", model, *flags)).wait_until_ready()
        eventually(lambda: {pod.state for pod in gateway.status()} == {"ready"})
        yield SimpleNamespace(gateway=gateway, old=old)


@pytest.mark.parametrize("leaving", ["decode", "encoder"])
def test_a_request_with_no_token_yet_moves_to_the_new_weights(fleet, leaving):
    gateway, old = fleet.gateway, fleet.old
    of_old_weights = gateway.chat(QUESTION, cache_salt="before").choices
    with ThreadPoolExecutor(1) as thread, suspended(psutil.Process(old["encoder"].process.pid)):
        moved = thread.submit(gateway.chat, QUESTION)
        eventually(lambda: old["decode"].metrics()["tectum_embedding_window_bytes"])
        old[leaving].process.kill()
        choices = moved.result().choices
    assert of_old_weights != choices == gateway.chat(QUESTION).choices
