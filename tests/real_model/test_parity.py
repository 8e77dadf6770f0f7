"""The real models, through the real services, against transformers."""

import copy
import functools

import pytest
import torch
import transformers
from PIL import Image
from skimage import data

from tectum.runtime.settings import DEFAULT_MODEL
from tests.support.forked import serving_forked
from tests.support.in_process import InProcess
from tests.support.media import user, video_part
from tests.support.pooling import assert_is_last_hidden_state, embed
from tests.support.reference import Case, Reference, error_ratios, greedy

TOKENS = 32
COFFEE, ASTRONAUT, CAT, ROCKET = (
    Image.fromarray(photo()) for photo in (data.coffee, data.astronaut, data.chelsea, data.rocket)
)
PANNING = [ROCKET.crop((left, 60, left + 400, 360)) for left in (0, 120, 240)]
CASES = {
    "photo": Case((COFFEE, "Describe it.")),
    "panorama": Case((COFFEE.crop((0, 120, 600, 260)), "Describe it.")),
    "two images": Case(
        ("Compare", CAT.crop((0, 50, 451, 250)), "with", ASTRONAUT), {"size": {"longest_edge": 768}}
    ),
    "clip": Case((PANNING, "What happens?")),
    "text": Case(("Why is the sky blue? Give 3  reasons.",)),
    "one tile": Case((CAT, "Describe it."), {"do_image_splitting": False}),
}


def names(*quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in CASES]


@pytest.fixture(scope="module")
def reference():
    return Reference(DEFAULT_MODEL)


@pytest.fixture(scope="module")
def float32_model(reference):
    return reference.model()


@pytest.fixture(scope="module")
def expected(reference, float32_model):
    return functools.cache(
        lambda name: greedy(float32_model, reference.inputs(CASES[name]), TOKENS)
    )


@pytest.fixture(scope="module")
def server():
    with serving_forked(DEFAULT_MODEL, "--dtype=float32") as server:
        yield server


@pytest.mark.parametrize("name", names("panorama", "clip", "text"))
def test_float32_gives_the_ids_tokens_and_logprobs_of_transformers(server, expected, name):
    expected(name).assert_matches(CASES[name].ask(server, max_tokens=TOKENS))


@pytest.mark.parametrize("name", names("one tile", "text"))
def test_float32_gives_the_embeddings_of_transformers(server, reference, float32_model, name):
    case = CASES[name]
    fields = {"messages": [case.message], "mm_processor_kwargs": case.processor_kwargs}
    assert_is_last_hidden_state(server, float32_model, reference.inputs(case), **fields)


def test_an_embedding_has_the_same_bits_in_any_batch(server):
    texts = ["A cat.", "Why is the sky blue? " * 20, "?", "Why is the sky blue? " * 19]
    assert embed(server, input=texts) == [embed(server, input=text)[0] for text in texts]


@pytest.fixture(scope="module")
def bfloat16_models(reference):
    return InProcess(reference.ours), reference.model(torch.bfloat16)


# Without bfloat16 instructions, transformers takes half a minute for each tile.
@pytest.mark.parametrize("name", names("one tile", "text"))
def test_bfloat16_errs_at_most_1_5_times_as_much_as_transformers(
    reference, expected, bfloat16_models, name
):
    ours, theirs = bfloat16_models
    exact, case = expected(name), CASES[name]
    their_logits = greedy(theirs, reference.inputs(case), TOKENS, forced=exact.token_ids).logits
    ratios = error_ratios(ours.logits(case, exact.token_ids), their_logits, exact.logits)
    print(f"{name}: our error over theirs is {ratios[0]:.2f} (RMS) and {ratios[1]:.2f} (largest)")
    assert max(ratios) <= 1.5


@pytest.mark.parametrize(
    ("case", "beams", "length_penalty", "max_tokens"),
    [
        (Case(("What is the capital of France?",)), 4, 1.0, 24),
        (Case(("Name a colour.",)), 3, 0.0, 16),
        (Case(("Is water wet?",)), 2, 2.0, 20),
        (Case((CAT, "What animal is this?"), {"do_image_splitting": False}), 3, 1.0, 16),
    ],
)
def test_beams_equal_those_of_transformers(
    server, reference, float32_model, case, beams, length_penalty, max_tokens
):
    inputs = reference.inputs(case)
    output = float32_model.generate(
        **inputs,
        num_beams=beams,
        num_return_sequences=beams,
        length_penalty=length_penalty,
        max_new_tokens=max_tokens,
        use_cache=True,
    )
    end = float32_model.generation_config.eos_token_id
    rows = output[:, inputs["input_ids"].shape[1] :].tolist()
    theirs = [row[: row.index(end) + 1] if end in row else row for row in rows]

    options = {"n": beams, "length_penalty": length_penalty, "max_tokens": max_tokens}
    answer = case.ask(server, use_beam_search=True, ignore_eos=False, **options)
    assert [choice["token_ids"] for choice in answer.choices] == theirs


@pytest.mark.slow
def test_the_first_smolvlm_matches_too_and_refuses_video():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    reference = Reference(name)
    case = Case((CAT.crop((0, 50, 451, 250)), "What is this?"), {"size": {"longest_edge": 1024}})
    with serving_forked(name, "--dtype=float") as server:
        answer, refusal = (
            case.ask(server, max_tokens=TOKENS),
            server.post(user(video_part(PANNING))),
        )
    greedy(reference.model(), reference.inputs(case), TOKENS).assert_matches(answer)
    assert refusal.status_code == 400
    assert "does not take video" in refusal.text


def assert_text_model_matches(model):
    reference = Reference(model)
    with serving_forked(model, "--dtype=float32") as server:
        answer = CASES["text"].ask(server, max_tokens=TOKENS)
    greedy(reference.model(), reference.inputs(CASES["text"]), TOKENS).assert_matches(answer)


def test_the_language_model_matches_as_a_llama_of_its_own(reference, float32_model, tmp_path):
    """Real weights for the text-only path, with no second model to download."""
    text_model = float32_model.model.text_model
    with torch.device("meta"):
        llama = transformers.LlamaForCausalLM(copy.deepcopy(text_model.config))
    llama.model, llama.lm_head = text_model, float32_model.lm_head
    llama.save_pretrained(tmp_path)
    tokenizer = copy.deepcopy(reference.processor.tokenizer)
    tokenizer.chat_template = "User: {{ messages[0].content }}<end_of_utterance>\nAssistant:"
    tokenizer.save_pretrained(tmp_path)
    assert_text_model_matches(tmp_path)


@pytest.mark.slow
def test_a_published_llama_matches():
    assert_text_model_matches("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.mark.slow
@pytest.mark.parametrize("rounded", ["int8", "an FP8 cache"])
def test_the_top_token_is_float32s_at_95_percent_of_2000_positions(server, reference, rounded):
    is_int8 = rounded == "int8"
    model = InProcess(reference.ours, quantization="int8" if is_int8 else None)
    sides = (
        functools.partial(model.logits, fp8=not is_int8),
        InProcess(reference.ours, dtype="float32").logits,
    )
    agreed = 0
    for seed, name in enumerate(["photo", "panorama", "two images", "clip", "text"] * 2):
        case = CASES[name]
        # Sampled text is harder to predict than greedy text, which soon repeats itself.
        answer = case.ask(server, max_tokens=200, temperature=1, seed=seed, cache_salt="int8")
        ours, exact = (side(case, answer.token_ids).argmax(1) for side in sides)
        agreed += int((ours == exact).sum())
    print(f"{rounded} agrees with float32 at {agreed} of 2000 positions")
    assert agreed >= 1900
