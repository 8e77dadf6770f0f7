import json
import os
import subprocess

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from PIL import Image

from tectum.v1 import inference_pb2 as api
from tests.support.media import clip, data_url, encode, image_part, picture, user, video_part
from tests.support.server import suspended
from tests.support.tools import tool


def request(*parts, **fields):
    parts = parts or [{"text": "Hello"}]
    fields.setdefault("messages", [{"role": "user", "parts": parts}])
    return api.GenerateRequest(**fields)


def test_merged_responses_add_up_to_those_of_one_token_each(tiny_server):
    sampling = {"max_tokens": 60, "seed": 3, "n": 2, "logprobs": 1, "ignore_eos": True}

    def answer(merge_tokens):
        call = request(sampling=sampling, merge_tokens=merge_tokens, cache_salt=str(merge_tokens))
        responses = list(tiny_server.stub.Generate(call))
        choices, texts = [api.GenerateResponse(), api.GenerateResponse()], ["", ""]
        for response in responses:
            choices[response.index].MergeFrom(response)
            choices[response.index].text = texts[response.index] = (
                texts[response.index] + response.text
            )
        return len(responses), choices

    assert answer(False) == (120, answer(True)[1])
    # A beam search sends all of its tokens together, however slow its steps are.
    beams = request(sampling=sampling | {"use_beam_search": True}, merge_tokens=True)
    assert [len(response.token_ids) for response in tiny_server.stub.Generate(beams)] == [60, 60]


def test_grpc_gives_what_http_gives(tiny_server):
    scenes = [picture(1), picture(2)]
    sampling = {"max_tokens": 9, "temperature": 0.7, "seed": 3, "n": 2, "top_k": 50, "top_p": 0.9}
    kwargs = {"size": {"longest_edge": 64}}
    over_http = tiny_server.chat(
        user(image_part(picture(0)), "and", video_part(scenes)),
        mm_processor_kwargs=kwargs,
        **sampling,
    )
    call = request(
        {"image": {"url": data_url(encode(picture(0)))}},
        {"text": "and"},
        {"video": {"data": clip(scenes)}},
        sampling=sampling | {"logprobs": 3, "ignore_eos": True},
        mm_processor_kwargs=kwargs,
        return_prompt_token_ids=True,
    )
    responses = list(tiny_server.stub.Generate(call))

    assert responses[0].prompt_token_ids == over_http.prompt_token_ids
    assert [r.usage.completion_tokens for r in responses] == [0] * 17 + [18]
    for index, expected in enumerate(over_http.choices):
        mine = [response for response in responses if response.index == index]
        assert "".join(response.text for response in mine) == expected["message"]["content"]
        assert mine[-1].finish_reason == api.FINISH_REASON_LENGTH
        entries = zip((r.logprobs[0] for r in mine), expected["logprobs"]["content"], strict=True)
        for ours, entry in entries:
            assert (ours.chosen.token, ours.chosen.logprob) == (entry["token"], entry["logprob"])
            assert [top.logprob for top in ours.top] == [
                t["logprob"] for t in entry["top_logprobs"]
            ]


def test_a_prompt_may_be_text_or_token_ids(tiny_server):
    def generate(**prompt):
        sampling = {"max_tokens": 4, "temperature": 0}
        call = api.GenerateRequest(sampling=sampling, return_prompt_token_ids=True, **prompt)
        return list(tiny_server.stub.Generate(call))

    from_text = generate(prompt="Once upon a")
    assert generate(prompt_token_ids=from_text[0].prompt_token_ids) == from_text
    assert tiny_server.stub.ListModels(api.ListModelsRequest()).models[0].id == "tiny"


REFUSALS = [
    (request({"image": {"data": b"junk"}}), "INVALID_ARGUMENT", "not an image"),
    (request({"image": {}}), "INVALID_ARGUMENT", "empty"),
    (request({"text": "a " * 3000}), "INVALID_ARGUMENT", "--max-model-len"),
    (request(model="é" * 9000), "NOT_FOUND", "is not served here"),
    (request({}), "INVALID_ARGUMENT", "a part must have"),
    (request(messages=[{"role": "king"}]), "INVALID_ARGUMENT", "'king' is not one of"),
    (request(prompt="both"), "INVALID_ARGUMENT", "exactly one of"),
    (request(sampling={"top_p": float("nan")}), "INVALID_ARGUMENT", "top_p is nan"),
    (request(sampling={"max_tokens": -1}), "INVALID_ARGUMENT", "max_tokens is -1"),
    (request(priority=5000), "INVALID_ARGUMENT", "priority is 5000"),
    (
        request(mm_processor_kwargs={"size": float("inf")}),
        "INVALID_ARGUMENT",
        "mm_processor_kwargs",
    ),
    (request({"image": {"data": bytes(2**24)}}), "INVALID_ARGUMENT", "--max-request-bytes"),
]


@pytest.mark.parametrize(("call", "code", "cause"), REFUSALS, ids=[r[2] for r in REFUSALS])
def test_a_bad_request_gets_a_code_and_its_cause(tiny_server, call, code, cause):
    with pytest.raises(grpc.RpcError) as refusal:
        list(tiny_server.stub.Generate(call))
    assert refusal.value.code().name == code
    assert cause in refusal.value.details()
    assert len(list(tiny_server.stub.Generate(request(sampling={"max_tokens": 1})))) == 1


def test_cancelling_frees_everything(tiny_server):
    call = tiny_server.stub.Generate(request(sampling={"n": 32, "ignore_eos": True}))
    next(call)
    assert tiny_server.metrics()["tectum_kv_blocks_in_use"] > 0
    call.cancel()
    tiny_server.wait_until_nothing_is_held()


def test_a_deadline_ends_a_request_that_waits_for_the_encoder(tiny_server):
    with suspended(tiny_server.children()["encoder"]), pytest.raises(grpc.RpcError) as ending:
        next(tiny_server.stub.Generate(request({"image": {"data": encode(picture(7))}}), timeout=1))
    assert ending.value.code() is grpc.StatusCode.DEADLINE_EXCEEDED
    tiny_server.wait_until_nothing_is_held()


@pytest.mark.parametrize(
    ("service", "names"),
    [
        ("gateway", ["InferenceService"]),
        ("encoder", ["EncoderService", "EncoderCacheService"]),
        ("decode", ["DecodeService"]),
    ],
)
def test_every_service_has_health_reflection_and_probes(tiny_server, service, names):
    flags = dict(a.split("=", 1) for a in tiny_server.children()[service].cmdline() if "=" in a)
    with grpc.insecure_channel(f"127.0.0.1:{flags['--grpc-port']}") as channel:
        listed = ProtoReflectionDescriptorDatabase(channel).get_services()
        for name in ["", *(f"tectum.v1.{name}" for name in names)]:
            health = health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(service=name)
            )
            assert health.status == health.SERVING
            assert not name or name in listed
    for path in ("healthz", "readyz", "metrics"):
        assert tiny_server.status_of(f"http://127.0.0.1:{flags['--port']}/{path}") == 200


def test_grpcurl_streams_text_about_a_6_mib_image(tiny_server):
    grpcurl = tool("grpcurl")
    image = encode(Image.frombytes("RGB", (1500, 1400), os.urandom(1500 * 1400 * 3)))
    assert len(image) > 6 * 2**20
    parts = [{"image": {"url": data_url(image)}}, {"text": "Describe it."}]
    sampling = {"max_tokens": 32, "temperature": 0}
    output = subprocess.check_output(
        [
            grpcurl,
            "-plaintext",
            "-d",
            "@",
            tiny_server.address,
            "tectum.v1.InferenceService/Generate",
        ],
        input=json.dumps({"messages": [{"role": "user", "parts": parts}], "sampling": sampling}),
        text=True,
    )
    messages = json.loads("[" + output.replace("}\n{", "},{") + "]")
    expected = tiny_server.chat(user(image_part(image), "Describe it."), **sampling).text
    assert "".join(message.get("text", "") for message in messages) == expected
