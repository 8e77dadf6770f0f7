"""Today's `tectum serve` gives the last release's token ids and logprobs, to the bit."""

import secrets

import pytest

from tectum import Client, SamplingParams
from tests.released.recordings import FOLDER, read
from tests.support.media import image_part, picture, user, video_part
from tests.support.released import RELEASED, install
from tests.support.server import TECTUM, serving
from tests.support.tiny_families import WITH_MEDIA

pytestmark = pytest.mark.slow

RELEASED_FAMILIES = [
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "mllama", "llava_next_video"),
    *("llama", "qwen2", "qwen3", "opt"),
]
QUESTIONS = {
    "text": user("Tell a story about a lighthouse, and about the people who kept it."),
    "image": user(image_part(picture(0, (150, 90))), "What is it?"),
    "video": user(video_part([picture(seed, (112, 84)) for seed in range(3)]), "What happens?"),
}
SAMPLINGS = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.9, "seed": 1, "n": 3, "top_k": 50, "top_p": 0.9, "min_p": 0.01},
    "penalties": {
        "temperature": 1,
        "seed": 2,
        "presence_penalty": 0.5,
        "frequency_penalty": -1.5,
        "repetition_penalty": 1.2,
        "logit_bias": {70: 6},
    },
    "beams": {"use_beam_search": True, "n": 3},
    "prompt logprobs": {"temperature": 0, "prompt_logprobs": 2},
}


def kinds_of_question(name):
    if name == "mllama":
        return ["text", "image"]
    return list(QUESTIONS) if name in (*WITH_MEDIA, "smolvlm", "default") else ["text"]


def answers(program, model, kinds):
    found, salt = {}, secrets.token_hex()
    with (
        serving(model, "--device=cpu", "--max-model-len=2048", program=program) as server,
        Client(server.address) as client,
    ):
        for kind in kinds:
            for name, options in SAMPLINGS.items():
                sampling = SamplingParams(max_tokens=24, ignore_eos=True, logprobs=3, **options)
                if kinds == ["text"]:  # A text model may have no chat template.
                    text = QUESTIONS[kind]["content"][0]["text"]
                    answer = client.generate(text, sampling, cache_salt=salt)
                else:
                    answer = client.chat([QUESTIONS[kind]], sampling, cache_salt=salt)
                assert [len(choice.logprobs) for choice in answer.outputs] == [24] * sampling.n
                assert bool(answer.prompt_logprobs) == ("prompt_logprobs" in options)
                found[kind, name] = (
                    answer.prompt_token_ids,
                    answer.prompt_logprobs,
                    answer.outputs,
                )
    return found


@pytest.mark.parametrize("name", ["smolvlm", *RELEASED_FAMILIES, "default"])
def test_the_answers_equal_the_releases(name, tiny, tiny_vlm):
    if name == "default":
        model = read(FOLDER / RELEASED / "flag_defaults.json")["serve"]["model"]
    else:
        model = tiny_vlm if name == "smolvlm" else tiny(name)
    kinds = kinds_of_question(name)
    released, today = answers(install().tectum, model, kinds), answers(TECTUM, model, kinds)
    for case, answer in released.items():
        assert today[case] == answer, case
