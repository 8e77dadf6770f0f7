"""The requests that broke Llama 3.2 Vision elsewhere."""

from functools import partial

import pytest

from tectum import LLM, Client, InvalidRequest, SamplingParams
from tests.support.forked import serving_forked
from tests.support.media import picture
from tests.support.reference import Case, Reference, greedy
from tests.support.server import NO_SPECULATION

FOUR_TILES, ONE_TILE, THREE_TILES = (
    picture(0, (112, 112)),
    picture(1, (40, 50)),
    picture(2, (160, 50)),
)
BOS = "<|begin_of_text|>"
GREEDY = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, logprobs=3)


@pytest.fixture(scope="module")
def reference(tiny):
    return Reference(tiny("mllama"))


@pytest.fixture(scope="module")
def server(reference):
    # An image has 68 cross keys.
    flags = ["--dtype=float32", "--max-model-len=64", "--max-num-batched-tokens=32"]
    with serving_forked(reference.folder, *flags, NO_SPECULATION) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with Client(server.address) as client:
        yield client


@pytest.fixture(scope="module")
def prompts(reference):
    bos, image = reference.processor.tokenizer.bos_token_id, reference.processor.image_token_id
    with_image = {
        "prompt_token_ids": [bos, image, bos, *range(40, 49)],
        "multi_modal_data": {"image": FOUR_TILES},
    }
    return [{"prompt_token_ids": [bos, *range(50, 56)]}, with_image]


@pytest.mark.parametrize("order", [1, -1])
def test_a_7_token_text_beside_a_12_token_image_request_gives_what_each_gives_alone(
    server, client, prompts, order
):
    alone = [client.generate(p, GREEDY, cache_salt=f"alone {order}").outputs for p in prompts]
    longer = SamplingParams(**vars(GREEDY) | {"max_tokens": 50})
    asks = [
        partial(
            client.generate, prompt, longer, priority=order * number, cache_salt=f"batch {order}"
        )
        for number, prompt in enumerate(prompts)
    ]
    client.generate(prompts[1], GREEDY, cache_salt=f"batch {order}")  # So that it need not wait.
    with server.counting() as rise:
        batched = server.at_once(asks)
    assert rise["tectum_step_requests_sum"] > 1.5 * rise["tectum_step_requests_count"]
    for (first,), output in zip(alone, batched, strict=True):
        assert output.outputs[0].logprobs[:8] == first.logprobs


@pytest.mark.parametrize(
    ("text", "images"),
    [
        ("No picture.", []),
        ("<|image|>Describe", [FOUR_TILES]),
        ("Words first <|image|>", [THREE_TILES]),
        ("a<|image|><|image|><|image|>b<|image|>c", [ONE_TILE, THREE_TILES, FOUR_TILES, ONE_TILE]),
    ],
)
def test_any_arrangement_of_images_matches(reference, client, text, images):
    expected = greedy(reference.model(), reference.inputs(Case(tuple(images)), BOS + text), 8)
    expected.assert_matches_output(
        client.generate({"prompt": text, "multi_modal_data": {"image": images}}, GREEDY)
    )


def test_text_before_an_image_is_not_taken_from_a_request_without_it(client):
    text, ask = "0123456789" * 4, partial(client.generate, sampling=GREEDY, cache_salt="prefix")
    ask(text)
    outputs = [
        ask({"prompt": text + "<|image|>?", "multi_modal_data": {"image": image}})
        for image in (ONE_TILE, FOUR_TILES, ONE_TILE)
    ]
    assert [output.num_cached_tokens for output in outputs] == [0, 0, 32]


def test_choices_and_later_requests_share_an_images_pages(server, client, prompts):
    ask = partial(client.generate, prompts[1], cache_salt="forks")
    choices = ask(SamplingParams(**vars(GREEDY) | {"n": 3})).outputs
    with server.counting() as rise:
        (again,) = ask(GREEDY).outputs
    assert [choice.logprobs for choice in choices] == [again.logprobs] * 3
    assert rise["tectum_encoder_units_total:hit"] == rise["tectum_encoder_units_total:miss"] == 0
    server.wait_until_nothing_is_held()


@pytest.mark.parametrize(("placeholders", "images"), [(2, 1), (0, 1), (1, 0)])
def test_a_count_that_does_not_match_is_refused_with_both_numbers(client, placeholders, images):
    prompt = {
        "prompt": "<|image|>" * placeholders + "Hi",
        "multi_modal_data": {"image": [ONE_TILE] * images},
    }
    with pytest.raises(
        InvalidRequest, match=f"has {placeholders} image placeholders.* {images} images"
    ):
        client.generate(prompt)


def test_llm_answers_a_text_prompt_and_an_image_prompt_together(reference):
    text = "<|image|><|begin_of_text|>What is it?"
    prompts = ["Why is the sky blue?", {"prompt": text, "multi_modal_data": {"image": FOUR_TILES}}]
    with LLM(
        reference.folder, max_model_len=4096, max_num_seqs=2, enforce_eager=True, dtype="float32"
    ) as llm:
        outputs = llm.generate(prompts, GREEDY)
    assert [output.prompt for output in outputs] == [prompts[0], text]
    for output, images in zip(outputs, [(), (FOUR_TILES,)], strict=True):
        greedy(
            reference.model(), reference.inputs(Case(images), BOS + output.prompt), 8
        ).assert_matches_output(output)
