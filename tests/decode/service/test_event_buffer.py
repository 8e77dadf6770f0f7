from tectum.decode.engine.events import Ended, Tokens
from tectum.decode.service.engine_thread import EventBuffer


def test_tokens_wait_for_company_but_never_past_the_delay():
    now = 0
    events = EventBuffer(10, lambda: now)
    for now in (0, 4):
        events.put(Tokens(1, [f"a{now}"], 0))
        events.put(Tokens(2, [f"b{now}"], 0))
        assert events.take(next_chance_in=4) == []
    assert events.take(next_chance_in=6) == [Tokens(1, ["a0", "a4"], 0), Tokens(2, ["b0", "b4"], 0)]
    assert events.take(next_chance_in=99) == []


def test_a_first_token_and_an_ending_do_not_wait():
    events = EventBuffer(10, lambda: 0)
    events.put(first := Tokens(1, ["a"], 0, are_first=True))
    assert events.take(0) == [first]
    events.put(Tokens(1, ["b"], 0))
    events.put(Ended(1, None))
    assert events.take(0) == [Tokens(1, ["b"], 0), Ended(1, None)]
