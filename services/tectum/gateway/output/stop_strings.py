"""Ends streamed text at a stop string, having sent no part of it."""

from collections.abc import Sequence

from tectum.gateway.output.text_reader import start_of_partial


class StopStrings:
    def __init__(self, stops: Sequence[str], *, include_stop: bool = False) -> None:
        self.stopped_by: str | None = None
        self._stops = stops
        self._include_stop = include_stop
        self._held_back = ""

    def feed(self, text: str, *, last: bool, may_stop: bool = True) -> str:
        """End the text at a stop string, or hold back an end of it that could become one."""
        text = self._held_back + text
        self._held_back = ""
        found = [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found and may_stop:
            start, stop = min(found)
            self.stopped_by = stop
            return text[:start] + stop if self._include_stop else text[:start]
        if last:
            return text
        safe = min((start_of_partial(text, stop) for stop in self._stops), default=len(text))
        self._held_back = text[safe:]
        return text[:safe]
