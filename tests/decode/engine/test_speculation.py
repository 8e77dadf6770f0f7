from dataclasses import replace

import numpy as np
import pytest

from tectum.decode.engine.config import SpeculativeConfig
from tectum.decode.engine.ngrams import NgramProposer
from tectum.runtime.errors import InvalidRequest
from tests.decode.engine.harness import Harness, plan_of, text, unit
from tests.simulation.fake_model import VOCABULARY, FakeMatcher

CONFIG = SpeculativeConfig(5, prompt_lookup_min=2, prompt_lookup_max=4, max_step_rows=16)


def proposer_after(plan, answer, config=CONFIG):
    proposer = NgramProposer(config, plan, max_tokens=100)
    proposer.catch_up(answer)
    return proposer


@pytest.mark.parametrize(
    ("prompt", "answer", "expected"),
    [
        ([1, 2, 3, 4, 5], [2, 3], 4),
        ([1, 2, 3, 4, 5], [9, 3], None),
        ([1, 2, 3, 4, 9, 2, 3, 5], [1, 2, 3], 4),
        ([2, 3, 4, 2, 3, 5], [9, 2, 3], 5),
        ([9], [1, 2, 3, 1, 2], 3),
    ],
    ids=["prompt", "too short", "longest", "latest", "answer"],
)
@pytest.mark.parametrize("earlier", [0, 50])
def test_the_guess_is_what_last_followed_the_longest_match(prompt, answer, expected, earlier):
    assert proposer_after(plan_of(text(earlier), prompt), answer).guess([], caution=0) == expected


def test_a_copy_keeps_to_its_passage_though_a_later_one_has_the_same_ngram():
    proposer = proposer_after(plan_of([7, 8, 1, 2, 3, 4, 5, 0, 1, 2, 3, 4, 6]), [7, 8])
    draft = []
    for _ in range(5):
        draft.append(proposer.guess(draft, caution=0))
    assert draft == [1, 2, 3, 4, 5]


def test_a_placeholder_is_never_guessed():
    proposer = proposer_after(plan_of([1, 2, 3], unit("image"), [4]), [1, 2])
    assert [proposer.guess(draft, caution=0) for draft in ([], [3])] == [3, None]


def test_after_wrong_guesses_only_a_longer_match_is_trusted_until_one_is_right():
    proposer = proposer_after(plan_of(text(9)), text(2))
    assert proposer.guess([], caution=0) is not None
    proposer.note_outcome(accepted=0, rejected=1)
    assert proposer.guess([], caution=0) is None
    assert proposer.guess(text(3)[2:], caution=0) is not None
    proposer.note_outcome(accepted=1, rejected=0)
    assert proposer.guess([], caution=0) is not None


def test_the_start_of_a_long_prompt_is_still_found():
    prompt = np.random.default_rng(0).integers(50_000, size=100_000).tolist()
    proposer = proposer_after(plan_of(prompt), prompt[:4])
    guesses = [proposer.guess(prompt[4:end], caution=0) for end in range(4, 40)]
    assert guesses[-20:] == prompt[20:40]


def looping(requests=1, max_tokens=50, speculative=CONFIG, **options):
    harness = Harness(speculative=speculative, **options)
    for number in range(requests):
        harness.add(plan_of(text(4, number)), max_tokens, temperature=0)
    return harness


def test_an_answer_that_repeats_itself_takes_fewer_steps():
    harness, steps = looping(), 0
    while harness.step():
        steps += 1
    harness.finish()
    counts = harness.engine.speculated
    assert 0 < counts["accepted_tokens"] < counts["draft_tokens"]
    assert steps == 50 - counts["accepted_tokens"]


@pytest.mark.parametrize(("requests", "drafts"), [(2, True), (3, False)])
def test_a_step_that_is_over_half_full_has_no_drafts(requests, drafts):
    harness = looping(requests, speculative=replace(CONFIG, max_step_rows=5))
    harness.finish()
    assert bool(harness.engine.speculated) == drafts


def test_a_step_that_fails_with_a_draft_is_run_again_without():
    harness = looping()
    execute_model = harness.runner.execute_model

    def fail_with_drafts(inputs, continuations):
        if continuations.drafts:
            raise MemoryError
        return execute_model(inputs, continuations)

    harness.runner.execute_model = fail_with_drafts
    harness.finish()
    assert harness.engine.speculated["drafts"] > harness.engine.speculated["accepted_tokens"] == 0


class BreaksAtTheSixthToken(FakeMatcher):
    def allowed_tokens(self):
        if len(self.accepted) == 5:
            raise InvalidRequest("the grammar cannot be followed")
        return np.arange(VOCABULARY) == len(self.accepted)

    def copy(self):
        return BreaksAtTheSixthToken(self.accepted)


def test_forced_tokens_are_drafted_and_a_grammar_fails_no_sooner_for_it():
    harness = Harness(speculative=CONFIG)
    request = harness.add(plan_of(text(4)), 20, grammar="forced")
    harness.engine.set_grammar(request, {0: BreaksAtTheSixthToken()})
    while harness.step():
        pass
    assert harness.engine.speculated == {"drafts": 1, "draft_tokens": 2, "accepted_tokens": 2}
    assert [chosen.token.id for chosen in harness.tokens(request)] == [0, 1, 2, 3, 4]
    assert isinstance(harness.error(request), InvalidRequest)
