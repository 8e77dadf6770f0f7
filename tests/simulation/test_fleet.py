"""A short run of the fleet's simulator, and proof that it notices when the gateway is broken."""

from collections import Counter

import pytest

from tectum.gateway.generation.generation import Generation
from tectum.gateway.generation.placement import Placement
from tectum.gateway.generation.unit_supplier import UnitSupplier
from tests.simulation.fleet_world import simulate_fleet


def test_every_request_gets_one_models_answer_or_an_ending_that_a_fault_explains():
    seen = sum(map(simulate_fleet, range(100)), Counter())
    exercised = ["finished in a fleet", "finished after outlasting --max-wait", "failover"]
    exercised += ["refused by a gateway", "refused by every pod", "client left"]
    exercised += ["ended by a hung tower", "its weights have gone"]
    assert [what for what in exercised if seen[what] < 5] == []


def test_a_seed_replays_exactly():
    assert [*map(simulate_fleet, range(5))] == [*map(simulate_fleet, range(5))]


def test_an_encoder_that_comes_back_with_new_weights_refuses_units_named_for_the_old():
    assert simulate_fleet(7210, older_share=1)["finished in a fleet"]


def test_a_request_moves_to_new_weights_however_long_ago_a_pod_failed_to_accept_it():
    assert simulate_fleet(16820, older_share=1)["finished after outlasting --max-wait"]


async def give_up_when_full(self, refusals):
    raise next(iter(refusals.values()))


MUTATIONS = {
    "a failover gives up on a full queue": (
        Generation,
        "_wait_for_room",
        give_up_when_full,
        "admitted work was lost",
    ),
    "a failover ignores rounding": (Placement, "_variant_of", lambda *_: b"", "wrong tokens"),
    "a slow encoder is taken for stuck": (
        UnitSupplier,
        "_report_progress",
        lambda *_: None,
        "nothing was stuck",
    ),
}


@pytest.mark.parametrize("mutation", MUTATIONS)
def test_a_deliberate_fault_is_caught(monkeypatch, mutation):
    owner, name, replacement, complaint = MUTATIONS[mutation]
    monkeypatch.setattr(owner, name, replacement)
    with pytest.raises(AssertionError, match=complaint):
        list(map(simulate_fleet, range(300)))
