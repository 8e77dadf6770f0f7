"""The engine's events on their way out.

A message costs more than a fast step, in this process, the gateway and the client alike. So tokens
that come within `--stream-delay` of each other travel together.
"""

from collections.abc import Callable

from tectum.decode.engine.events import Event, Tokens


class Outbox:
    def __init__(self, delay: float, clock: Callable[[], float]) -> None:
        self._delay = delay
        self._clock = clock
        self._events: list[Event] = []
        self._tokens: dict[int, Tokens] = {}  # Each request's entry in `_events`.
        self._due = float("inf")

    def put(self, event: Event) -> None:
        may_wait = isinstance(event, Tokens) and not event.are_first
        self._due = min(self._due, self._clock() + self._delay * may_wait)
        if isinstance(event, Tokens) and may_wait:
            if earlier := self._tokens.get(event.request_id):
                earlier.tokens.extend(event.tokens)
                return
            self._tokens[event.request_id] = event
        self._events.append(event)

    def take(self, next_chance_in: float) -> list[Event]:
        """All of the events, unless all can wait for the next chance."""
        if self._clock() + next_chance_in < self._due:
            return []
        events, self._events, self._tokens, self._due = self._events, [], {}, float("inf")
        return events
