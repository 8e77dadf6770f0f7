from tectum.decode.engine.events import Ended, Tokens
from tectum.decode.service.outbox import Outbox


def test_tokens_wait_for_company_but_never_past_the_delay():
    now = 0
    outbox = Outbox(10, lambda: now)
    for now in (0, 4):
        outbox.put(Tokens(1, [f"a{now}"], 0))
        outbox.put(Tokens(2, [f"b{now}"], 0))
        assert outbox.take(next_chance_in=4) == []
    assert outbox.take(next_chance_in=6) == [Tokens(1, ["a0", "a4"], 0), Tokens(2, ["b0", "b4"], 0)]
    assert outbox.take(next_chance_in=99) == []


def test_a_first_token_and_an_ending_do_not_wait():
    outbox = Outbox(10, lambda: 0)
    outbox.put(first := Tokens(1, ["a"], 0, are_first=True))
    assert outbox.take(0) == [first]
    outbox.put(Tokens(1, ["b"], 0))
    outbox.put(Ended(1, None))
    assert outbox.take(0) == [Tokens(1, ["b"], 0), Ended(1, None)]
