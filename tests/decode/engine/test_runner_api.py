"""What the runner is given is a copy: it shares nothing that the engine goes on to change."""

import dataclasses

import numpy as np

from tests.decode.engine.harness import Harness, plan_of, text, unit
from tests.simulation.fake_model import FakeMatcher, cross_spans


def contents(value):
    """All that can be reached from a value, which must consist of frozen parts."""
    if dataclasses.is_dataclass(value):
        assert value.__dataclass_params__.frozen, type(value)
        return [contents(getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, tuple):
        return [contents(item) for item in value]
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, dict):
        return {key: contents(item) for key, item in value.items()}
    assert isinstance(value, int | float | str | bytes | frozenset | None), type(value)
    return value


def test_no_input_holds_live_state_or_changes_after_its_step():
    harness = Harness(max_num_batched_tokens=7)
    seen, execute_model = [], harness.runner.execute_model

    def record(inputs, continuations):
        seen.extend((item, contents(item)) for item in [*inputs, continuations])
        return execute_model(inputs, continuations)

    harness.runner.execute_model = record
    harness.add(plan_of(text(3), unit("a"), text(2)), 9, n=2, repetition_penalty=2)
    harness.add(plan_of(text(5, 1), cross_spans=cross_spans(unit("b"))), prompt_logprobs=0)
    harness.add(plan_of(text(5, 2)), n=2, use_beam_search=True)
    harness.engine.set_grammar(harness.add(plan_of(text(2, 3)), grammar="any"), {0: FakeMatcher()})
    harness.finish()
    kinds = {type(item).__name__ for item, _ in seen}
    assert kinds == {"SequenceInput", "CrossKeysInput", "Continuations"}
    assert [contents(item) for item, _ in seen] == [then for _, then in seen]


def test_after_its_first_decode_a_sequence_is_only_continued():
    harness = Harness()
    steps, execute_model = [], harness.runner.execute_model

    def record(inputs, continuations):
        steps.append((len(inputs), len(continuations.places)))
        return execute_model(inputs, continuations)

    harness.runner.execute_model = record
    harness.add(plan_of(text(9)), 12, repetition_penalty=2)
    harness.add(plan_of(text(6, 1)), 12, n=2)
    harness.finish()
    assert steps == [(2, 0), (3, 0), *[(0, 3)] * 10]
