import math
from collections import Counter

import numpy as np
import pytest

from tectum.decode.engine.runner_api import SamplingState
from tectum.decode.sampling.host import sample
from tectum.protocol.sampling import Sampling

CHANCES = [0.1, 0.4, 0.05, 0.3, 0.15]
LOGITS = np.log(CHANCES, dtype=np.float32) + 7
NO_PROMPT = np.zeros(0, np.int32)


def draw(sampling, choice, position):
    (token,) = sample(LOGITS, SamplingState(sampling, choice, position, NO_PROMPT)).tokens
    return token


def shares(draws=4000, **options):
    counts = Counter(draw(Sampling(1, **options), 0, place).id for place in range(draws))
    return [counts[token_id] / draws for token_id in range(len(CHANCES))]


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 5e-324}, [0, 1, 0, 0, 0]),
        ({"temperature": 0.5}, [chance**2 for chance in CHANCES]),
        ({"top_k": 2}, [0, 0.4, 0, 0.3, 0]),
        ({"top_k": 99}, CHANCES),
        ({"top_p": 0.75}, [0, 0.4, 0, 0.3, 0.15]),
        ({"top_p": 1e-9}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 0.4, 0, 0.3, 0]),  # top_p sees what top_k left.
    ],
)
def test_tokens_are_drawn_with_the_right_chances(options, weights):
    drawn = shares(**options)
    assert drawn == pytest.approx([weight / sum(weights) for weight in weights], abs=0.025)
    assert [share > 0 for share in drawn] == [weight > 0 for weight in weights]


def test_a_draw_depends_on_seed_choice_and_position_alone():
    def draws(seed, choice):
        return [draw(Sampling(1, seed=seed), choice, place).id for place in range(30)]

    assert draws(1, 0) == draws(1, 0)
    assert len({tuple(draws(*pair)) for pair in [(1, 0), (0, 1), (1, 1), (2**64 - 1, 0)]}) == 4


def test_logprobs_are_the_models_own_whatever_the_temperature():
    token = draw(Sampling(1, temperature=0.3, top_k=1, top_logprobs=2), 0, 0)
    assert (token.id, token.logprob) == (1, pytest.approx(math.log(0.4), abs=1e-6))
    assert token.alternatives == ((1, token.logprob), (3, pytest.approx(math.log(0.3), abs=1e-6)))


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_broken_logits_are_an_error_not_a_token(value, temperature):
    logits = np.array([1, value, 2], dtype=np.float32)
    output = sample(logits, SamplingState(Sampling(1, temperature=temperature), 0, 0, NO_PROMPT))
    assert isinstance(output.error, FloatingPointError)
    assert not output.tokens


def test_the_choices_that_fork_from_a_prompt_get_the_draws_that_each_would_get_alone():
    sampling = Sampling(1, n=20, seed=3)
    output = sample(LOGITS, SamplingState(sampling, 0, 9, NO_PROMPT, num_branches=20))
    assert list(output.branches) == [draw(sampling, choice, 9) for choice in range(20)]
    assert len(set(output.branches)) > 1


def test_a_beam_gets_twice_its_width_in_candidates_at_most_however_many_tokens_stop_it():
    logits = -np.arange(5000, dtype=np.float32) / 100
    sampling = Sampling(8, n=128, use_beam_search=True, stop_token_ids=frozenset(range(256)))
    state = SamplingState(sampling, 0, 1, np.zeros(1, np.int32), num_branches=128)
    candidates = [token.id for token in sample(logits, state).branches]
    assert candidates == [*range(128), *range(256, 384)]
