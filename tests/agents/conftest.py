import contextlib
import os
from types import SimpleNamespace
from unittest import mock

import anthropic
import openai
import pytest

from tests.support.scripted_model import ScriptedModel
from tests.support.server import eventually
from tests.support.texts import THINKING_TEMPLATE

KEY = "a-key"


@pytest.fixture(autouse=True)
def _only_the_test_server():
    """Otherwise the Agents SDK sends traces to OpenAI."""
    offline = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "no_proxy": "127.0.0.1"}
    with mock.patch.dict(os.environ, offline):
        yield


@pytest.fixture(scope="package")
def model(tiny, tmp_path_factory):
    """It thinks and calls tools as Qwen3.5 does, and writes what a test tells it to.

    Its first gateway takes only text, and leaves it to the model whether to think.
    """
    with contextlib.ExitStack() as stack:
        scripts = tmp_path_factory.mktemp("scripts")
        model = ScriptedModel(tiny("qwen3_5"), scripts, stack, "--tool-call-parser=qwen3_xml")
        model.gateway = model.start_gateway([model.decode], f"--chat-template={THINKING_TEMPLATE}")
        model.will_write = lambda output: model.write_script("default", output)
        yield with_clients(model, model.gateway)


@pytest.fixture(scope="package")
def agent_model(model):
    """The same behind a key, with an encoder and Qwen3.5's template, which opens a thought."""
    encoder = model.start_encoder()
    flags = [f"--encoder={encoder.address}", f"--api-key={KEY}"]
    flags.append('--default-chat-template-kwargs={"enable_thinking": true}')
    gateway = model.start_gateway([model.decode], *flags)
    eventually(lambda: gateway.metrics()["tectum_pods_ready:encoder"] == 1)
    own = SimpleNamespace(gateway=gateway, encoder=encoder, key=KEY, will_write=model.will_write)
    return with_clients(own, gateway)


def with_clients(model, gateway):
    model.openai = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=KEY, max_retries=0)
    model.anthropic = anthropic.Anthropic(base_url=gateway.url, api_key=KEY, max_retries=0)
    return model
