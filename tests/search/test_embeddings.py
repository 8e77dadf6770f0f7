"""Embeddings, against transformers and against themselves in other batches."""

import asyncio
import json
import shutil
from functools import partial

import numpy as np
import openai
import pytest
import torch
from safetensors.torch import load_file, save_file

from tectum import AsyncClient, Client, Document, Image, InvalidRequest, Video
from tectum.decode.engine.pooler import Pooler
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.loading.pooling_config import PoolingConfig
from tectum.protocol.pooling import PoolingMode
from tests.support import faulty
from tests.support.forked import serving_forked
from tests.support.media import clip, encode, image_part, picture, user, video_part
from tests.support.pdfs import file_part, numbered_pdf
from tests.support.pooling import assert_close, assert_is_last_hidden_state, embed, hidden_states
from tests.support.reference import Reference, standard_cases
from tests.support.server import eventually, together
from tests.support.two_pods import serving_two_pods

TEXTS = ["Why is the sky blue? " * count for count in (1, 9, 30, 31)] + ["?"]
SCENES = [picture(seed) for seed in range(2, 6)]


@pytest.fixture(scope="module")
def reference(qwen):
    return Reference(qwen)


def test_each_mix_of_media_gives_the_last_hidden_state_of_transformers(server, reference):
    model = reference.model()
    cases = standard_cases(reference, picture(0), picture(1, (64, 120)), SCENES)
    assert len(cases) == 5
    for case in cases.values():
        # The processor's own ending, which `Reference` leaves off a prompt that is to be answered.
        inputs = reference.inputs(case, reference.text(case) + "<|endoftext|>")
        assert_is_last_hidden_state(server, model, inputs, messages=[case.message])


def test_input_is_a_raw_prompt_as_text_or_as_token_ids(server, reference):
    inputs = reference.processor.tokenizer(TEXTS[2], return_tensors="pt")
    assert_is_last_hidden_state(server, reference.model(), inputs, input=TEXTS[2])
    token_ids = inputs["input_ids"][0].tolist()
    assert embed(server, input=token_ids) == embed(server, input=[TEXTS[2]])
    unended = embed(server, input=TEXTS[2], add_special_tokens=False)
    assert unended == embed(server, input=[token_ids[:-1]])


def test_vllms_way_to_write_the_recipe_gives_the_same(server):
    messages = [{"role": "system", "content": "Represent it."}, user(image_part(picture(0)))]
    opened = [*messages, {"role": "assistant", "content": [{"type": "text", "text": ""}]}]
    fields = {"continue_final_message": True, "add_special_tokens": True}
    assert embed(server, messages=opened, **fields) == embed(server, messages=messages)


def test_a_vector_has_the_same_bits_in_any_batch_and_from_the_cache(server):
    chats = [[user(image_part(picture(0)), text)] for text in TEXTS] + [[user(video_part(SCENES))]]
    alone = [embed(server, input=text)[0] for text in TEXTS]
    alone += [embed(server, messages=chat)[0] for chat in chats]
    calls = [
        partial(embed, server, input=TEXTS, cache_salt="shared"),
        partial(embed, server, messages=chats, cache_salt="shared"),
        *(partial(server.chat, *chat, cache_salt="shared", max_tokens=40) for chat in chats[:3]),
    ]
    for _ in range(2):
        texts, pictures, *_ = together(calls)
        assert texts + pictures == alone
    assert len({tuple(vector) for vector in alone}) == len(alone)


def test_generation_and_embeddings_share_their_caches(server):
    messages = [user(image_part(picture(9)), TEXTS[1])]
    answer = server.chat(*messages, cache_salt="both")
    with server.counting() as rise:
        body = {"messages": messages, "cache_salt": "both"}
        usage = server.http.post("/v1/embeddings", json=body).json()["usage"]
    assert usage["prompt_tokens"] == len(answer.prompt_token_ids)
    assert usage["prompt_tokens_details"]["cached_tokens"] >= usage["prompt_tokens"] - 16
    assert rise["tectum_encoder_units_total:miss"] == 0
    server.wait_until_nothing_is_held()


def test_openais_client_sends_far_more_inputs_than_the_queue_has_places(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
    texts = [str(number) for number in range(600)]
    response = client.embeddings.create(model="", input=texts, dimensions=8)
    assert [entry.index for entry in response.data] == [*range(600)]
    whole = np.array(embed(server, input=texts[-1])[0])
    assert_close(response.data[-1].embedding, whole[:8] / np.linalg.norm(whole[:8]))


def test_grpc_and_the_python_clients_give_the_same_bits_as_http(server):
    photo, video, pdf = encode(picture(0)), clip(SCENES), numbered_pdf(2)
    small = {"mm_processor_kwargs": {"max_pixels": 96 * 96}}
    system = {"role": "system", "content": "Represent it."}
    parts = ["a", image_part(photo), video_part(video), file_part(pdf, pages="2")]
    expected = embed(server, messages=[[system, user(part)] for part in parts], **small)
    inputs = ["a", Image(photo), Video(video), Document(pdf, pages=2)]

    async def embed_async():
        async with AsyncClient(server.address) as client:
            return await client.embed(inputs, instruction="Represent it.", **small)

    assert [output.outputs.embedding for output in asyncio.run(embed_async())] == expected
    with Client(server.address) as client:
        assert client.embed([system, user("a")])[0].outputs.embedding == expected[0]
        assert [o.outputs.embedding for o in client.embed(TEXTS)] == embed(server, input=TEXTS)
        with pytest.raises(InvalidRequest, match=r"inputs\.1: set exactly one of messages"):
            client.embed(["a", ""])


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "set exactly one of input and messages"),
        ({"input": []}, "input has 0 entries, and must have from 1 to 2048"),
        ({"input": ["a"] * 2049}, "input has 2049 entries"),
        ({"input": ["a", "b " * 2000]}, "maximum context length is 1024 tokens"),
        ({"input": ["a", "b " * 2000]}, ", in input.1"),
        ({"input": [[1], [10**6]]}, "input.1: token id 1000000"),
        ({"input": "a", "dimensions": 999}, "dimensions is 999, and must be from 1 to"),
        ({"input": "a", "temperature": 0}, "temperature is not supported"),
        ({"input": "a", "add_generation_prompt": True}, "cannot be used without messages"),
        ({"messages": [[user("a")], [user(image_part(b"junk"))]]}, "input.1: media item 1"),
    ],
)
def test_a_bad_call_is_refused_before_any_of_it_runs(server, body, cause):
    with server.counting() as rise:
        response = server.http.post("/v1/embeddings", json=body)
    assert (response.status_code, cause in response.text) == (400, True), response.text
    assert rise["tectum_tokens_total:prompt"] == 0


def with_modules(folder, *kinds, pooling=None):
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": kind} for kind in kinds]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "Pooling").mkdir(exist_ok=True)
    (folder / "Pooling/config.json").write_text(json.dumps(pooling or {}))
    return folder


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4_e2b", "llama"])
def test_a_checkpoints_mean_is_followed_to_the_bit_in_any_chunks(tiny, tmp_path, family):
    """Every row must be computed, so the prefix cache may skip none."""
    folder = shutil.copytree(tiny(family), tmp_path / "model")
    with_modules(folder, "Transformer", "Pooling", pooling={"pooling_mode_mean_tokens": True})
    reference, prompts = Reference(folder), [[*range(40, 40 + n)] for n in (150, 90, 149, 1)]
    flags = ["--dtype=float32", "--max-model-len=160", "--max-num-batched-tokens=37"]
    with serving_forked(folder, *flags) as server:
        alone = [embed(server, input=prompt)[0] for prompt in prompts]
        assert embed(server, input=prompts * 2) == alone * 2
    states = hidden_states(reference.model(), {"input_ids": torch.tensor(prompts[:1])})
    assert_close(alone[0], states.mean(dim=0))  # It has no module that normalizes.


def test_a_checkpoint_for_embeddings_needs_no_lm_head_and_gives_its_instruction(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen2_5_vl"), tmp_path / "model")
    messages = [{"role": "system", "content": "Represent it."}, user("a")]
    with serving_forked(folder) as server:
        expected = embed(server, messages=messages)
    for file in folder.glob("*.safetensors"):
        save_file({k: v for k, v in load_file(file).items() if "lm_head" not in k}, file)
    with_modules(folder, "Pooling", "Normalize", pooling={"pooling_mode": "lasttoken"})
    prompts = {"prompts": {"default": "Represent it."}, "default_prompt_name": "default"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    with serving_forked(folder) as server:
        assert embed(server, messages=messages[1:]) == embed(server, messages=messages) == expected
        refusal = server.post(user("a"))
    assert (refusal.status_code, "has no lm_head" in refusal.text) == (400, True)


@pytest.mark.parametrize(
    ("kinds", "pooling", "problem"),
    [
        (["Pooling", "Dense"], {"pooling_mode": "mean"}, "has a Dense module"),
        (["Pooling"], {"pooling_mode": ["cls", "mean"]}, "joins the modes ['cls', 'mean']"),
        (["Pooling"], {"pooling_mode": "median"}, "'median'"),
        (["Pooling"], None, "Pooling/config.json is missing"),
    ],
)
def test_a_config_that_cannot_be_followed_says_why(tmp_path, kinds, pooling, problem):
    config = PoolingConfig.of(Checkpoint(with_modules(tmp_path, *kinds, pooling=pooling)))
    assert problem in config.problem


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        (PoolingMode.MAX, [7, -1]),
        (PoolingMode.MEAN, [4, -2.5]),
        (PoolingMode.MEAN_SQRT_LENGTH, [8, -5]),
        (PoolingMode.WEIGHTED_MEAN, [5, -3]),
    ],
)
def test_each_mode_reduces_rows_as_sentence_transformers_defines_it(mode, expected):
    rows, pooler = np.array([[1, -1], [3, -2], [5, -3], [7, -4]], np.float32), Pooler(mode)
    pooler.add(rows[:3])
    pooler.add(rows[3:])
    assert pooler.vector().tolist() == expected


def test_a_call_outlives_the_decode_pod_that_ran_it(tiny, tmp_path):
    with serving_two_pods(tiny("qwen3_vl"), tmp_path / "fault") as gateway:
        expected = embed(gateway, input=TEXTS)
        faulty.set_fault(gateway.fault, "wedge")

        def kill_a_busy_pod():
            def busy():
                return [p for p in gateway.status() if p.address in gateway.decoders and p.load]

            gateway.decoders.pop(eventually(busy)[0].address).process.kill()
            eventually(lambda: gateway.metrics()["tectum_failovers_total"])
            faulty.set_fault(gateway.fault, "")

        assert together([partial(embed, gateway, input=TEXTS), kill_a_busy_pod])[0] == expected
