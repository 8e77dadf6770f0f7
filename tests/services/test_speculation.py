"""Speculative decoding through the running services, with a real grammar."""

import pytest

from tests.support.forked import serving_forked
from tests.support.media import user

SCHEMA = {
    "type": "object",
    "properties": {"a_long_key_that_is_forced": {"type": "boolean"}, "another": {"enum": [1, 2]}},
    "required": ["a_long_key_that_is_forced", "another"],
    "additionalProperties": False,
}
OPTIONS = [
    {"logit_bias": {"70": 100, "71": 100}, "temperature": 2, "seed": 1, "n": 2},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}},
]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_another_method_falls_back_to_ngrams_which_change_no_answer(tiny_llama, ranks):
    def answers(method):
        """For each request: its choices, and the tokens that were drafted and accepted."""
        found = []
        flags = [f"--speculative-config.method={method}", f"--tensor-parallel-size={ranks}"]
        with serving_forked(tiny_llama, *flags) as server:
            for options in OPTIONS:
                with server.counting() as rise:
                    choices = server.chat(user("Hi"), max_tokens=60, **options).choices
                counts = (f"tectum_spec_decode_num_{k}_tokens_total" for k in ("draft", "accepted"))
                found.append((choices, *map(rise.get, counts)))
            server.wait_until_nothing_is_held()
            assert ("so ngram is used instead" in server.log) == (method == "eagle")
        return found

    (guessed, drafted, accepted), (forced, _, accepted_by_force) = answers("eagle")
    assert answers("none") == [(guessed, 0, 0), (forced, 0, 0)]
    assert 0 < accepted < drafted
    assert accepted_by_force > 10
