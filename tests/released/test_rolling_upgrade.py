"""The last release's services beside today's, as they run during a rolling upgrade."""

import contextlib
import itertools
import json
import secrets

import psutil
import pytest

from tectum import Client, SamplingParams, StructuredOutputsParams, Video
from tests.support.media import clip, image_part, picture, user, video_part
from tests.support.released import install
from tests.support.server import TECTUM, Server, eventually, suspended

pytestmark = pytest.mark.slow

VERSIONS = ("old", "new")
# The versions of the gateway, the encoder and decode.
MIXES = [mix for mix in itertools.product(VERSIONS, repeat=3) if len(set(mix)) > 1]
SCENES = [picture(seed) for seed in range(6)]
SCHEMA = {"type": "array", "items": {"enum": ["a", "b"]}, "minItems": 3, "maxItems": 5}


class Deployment(contextlib.ExitStack):
    def __init__(self, model):
        super().__init__()
        self._model, self._release = model, install()

    def start(self, version, role, *flags):
        program = self._release.tectum if version == "old" else TECTUM
        pod = self.enter_context(Server(role, self._model, *flags, program=program))
        pod.wait_until_ready()
        if role != "gateway":  # It loads no kernels, and `install` has checked its imports.
            files = [mapped.path for mapped in psutil.Process(pod.process.pid).memory_maps()]
            (kernels,) = [file for file in files if "tectum_kernels/_native" in file]
            assert kernels.startswith(str(self._release.environment.resolve())) == (
                version == "old"
            )
        return pod

    def gateway(self, version, encoder, *decodes):
        links = [f"--encoder={encoder.address}", *(f"--decode={pod.address}" for pod in decodes)]
        gateway = self.start(version, "gateway", *links)
        eventually(lambda: {pod.state for pod in gateway.status()} == {"ready"})
        return gateway


@pytest.fixture(scope="module")
def shared(tiny_vlm):
    with Deployment(tiny_vlm) as deployment:
        yield deployment


@pytest.fixture(scope="module")
def encoders(shared):
    return {version: shared.start(version, "encoder") for version in VERSIONS}


@pytest.fixture(scope="module")
def decodes(shared):
    return {version: shared.start(version, "decode") for version in VERSIONS}


@pytest.fixture(scope="module")
def all_new(shared, encoders, decodes):
    return shared.gateway("new", encoders["new"], decodes["new"])


@pytest.fixture
def deployment(tiny_vlm):
    with Deployment(tiny_vlm) as deployment:
        yield deployment


def streamed(gateway, question):
    options = {"max_tokens": 40, "seed": 1, "ignore_eos": True, "logprobs": True, "stream": True}
    response = gateway.post(question, cache_salt=secrets.token_hex(), **options)
    *events, ending, _ = response.text.split("\n\n")
    assert ending == "data: [DONE]"
    choices = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    text = "".join(choice["delta"]["content"] for choice in choices)
    return text, [entry for choice in choices for entry in choice["logprobs"]["content"]]


def answers(gateway):
    hello, image = user("Hello"), user(image_part(picture(0)), "What is it?")
    with Client(gateway.address) as client:
        upload = {"type": "video_url", "video_url": {"url": client.upload(clip(SCENES))}}
        scored = client.generate("Once upon a", SamplingParams(temperature=0, prompt_logprobs=2))
    return {
        "text": gateway.chat(hello).choices,
        "image": gateway.chat(image).choices,
        "video": gateway.chat(user(video_part(SCENES), "What happens?")).choices,
        "upload": gateway.chat(user(upload)).choices,
        "stream": streamed(gateway, image),
        "schema": gateway.chat(image, guided_json=SCHEMA, max_tokens=40, ignore_eos=False).choices,
        "sampled": gateway.chat(hello, temperature=1, seed=1, n=3, frequency_penalty=1).choices,
        "beams": gateway.chat(hello, use_beam_search=True, n=2).choices,
        "prompt logprobs": scored.prompt_logprobs,
    }


@pytest.mark.parametrize(
    "mix", MIXES, ids=["gateway={},encoder={},decode={}".format(*m) for m in MIXES]
)
def test_any_mix_of_versions_answers_as_the_new_one_does(
    mix, deployment, encoders, decodes, all_new
):
    gateway = deployment.gateway(mix[0], encoders[mix[1]], decodes[mix[2]])
    assert answers(gateway) == answers(all_new)
    for service in (gateway, encoders[mix[1]], decodes[mix[2]]):
        service.wait_until_nothing_is_held()


def test_an_old_gateway_never_uses_an_int8_encoder(deployment, encoders, decodes, all_new):
    rounded = deployment.start("new", "encoder", "--encoder-quantization=int8")
    links = [f"--encoder={rounded.address}", f"--decode={decodes['old'].address}"]
    question = user(video_part(SCENES), "What happens?")
    plain_answer = all_new.chat(question).choices

    mixed = deployment.start("old", "gateway", *links, f"--encoder={encoders['old'].address}")
    eventually(lambda: {pod.state for pod in mixed.status()} == {"ready"})
    assert mixed.chat(question).choices == plain_answer
    only_int8 = deployment.start("old", "gateway", *links, "--empty-tier-wait=1")
    assert only_int8.post(question).status_code == 503
    assert rounded.metrics()["tectum_encoder_units_total:miss"] == 0
    # A new gateway pairs it with the same old decode pod.
    assert deployment.gateway("new", rounded, decodes["old"]).chat(question).choices != plain_answer


def long_stream(client):
    sampling = SamplingParams(
        n=2,
        seed=1,
        max_tokens=600,
        logprobs=1,
        frequency_penalty=0.5,
        structured_outputs=StructuredOutputsParams(regex=r"([a-f]{3} \d\n){300}"),
    )
    question = {"role": "user", "content": [Video(SCENES), "What happens?"]}
    return client.stream_chat([question], sampling, cache_salt=secrets.token_hex())


def tokens_by_choice(responses):
    choices = {}
    for response in responses:
        choices.setdefault(response.index, []).extend(response.logprobs)
    return choices


@pytest.mark.parametrize("gateway_version", VERSIONS)
@pytest.mark.parametrize(("first", "second"), [("old", "new"), ("new", "old")])
def test_a_stream_fails_over_to_a_decode_pod_of_the_other_version(
    gateway_version, first, second, deployment, encoders, decodes, all_new
):
    doomed, survivor = deployment.start(first, "decode"), decodes[second]
    gateway = deployment.gateway(gateway_version, encoders[gateway_version], doomed, survivor)
    with Client(all_new.address) as client:
        expected = tokens_by_choice(long_stream(client))

    with Client(gateway.address) as client, survivor.counting() as rise:
        # While the survivor is silent, the stream can begin only on the other pod.
        with suspended(psutil.Process(survivor.process.pid)):
            eventually(lambda: gateway.metrics()["tectum_pods_ready:decode"] == 1)
            stream = long_stream(client)
            begun = list(itertools.islice(stream, 10))
            doomed.process.kill()
        assert tokens_by_choice([*begun, *stream]) == expected
    assert gateway.metrics()["tectum_failovers_total"] == 1
    assert rise["tectum_step_tokens_sum"] > 0


def test_embeddings_go_only_to_decode_pods_that_can_pool(shared, encoders, decodes):
    body = {"input": [str(number) for number in range(20)]}
    only_old = shared.gateway("new", encoders["old"], decodes["old"])
    refusal = only_old.http.post("/v1/embeddings", json=body)
    assert (refusal.status_code, "serves no embeddings" in refusal.text) == (503, True)
    mixed = shared.gateway("new", encoders["old"], *decodes.values())
    assert len(mixed.http.post("/v1/embeddings", json=body).json()["data"]) == 20
