import pytest

from tectum.gateway.fleet import routing
from tectum.gateway.generation.placement import affinity_key
from tectum.gateway.prompt.renderer import opening_of
from tectum.gateway.request import Conversation, Message
from tests.decode.engine.harness import plan_of, text, unit
from tests.simulation.routing import compare, share_moved_by_one_more_encoder


@pytest.mark.parametrize(
    ("pods", "slack"), [(200, routing.REQUEST_SLACK), (50, routing.UNIT_SLACK)]
)
def test_routing_keeps_most_of_hashings_hits_without_its_hot_spots(pods, slack):
    ours, in_turn, hashed = compare(pods, slack, jobs_per_pod=8000 // pods).values()
    assert ours.hit_rate > max(0.7 * hashed.hit_rate, 3 * in_turn.hit_rate)
    assert ours.peak_load <= 6 + slack < hashed.peak_load


def test_one_more_encoder_takes_only_its_share_of_the_keys():
    assert share_moved_by_one_more_encoder(50, 10_000) == pytest.approx(1 / 51, rel=0.2)


def test_turns_of_a_conversation_stay_together_and_a_shared_system_prompt_does_not_bind():
    def key(*turns, plan=None):
        messages = (
            Message("system", ("Long rules.",)),
            *(Message("user", (turn,)) for turn in turns),
        )
        return affinity_key(opening_of(Conversation(messages), None), plan or plan_of(text(99)))

    assert key("First.") == key("First.", "Second.") != key("Other.")
    assert key("First.", plan=plan_of(unit("photo"))) == key(
        "Other.", plan=plan_of(text(3), unit("photo"))
    )
