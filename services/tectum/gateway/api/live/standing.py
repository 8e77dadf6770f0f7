"""A question that is asked again and again. It is one loop, so its askings cannot pile up."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import replace

from tectum.gateway.api.live.answers import Answerer
from tectum.gateway.api.live.events import Failure
from tectum.gateway.api.live.messages import Ask
from tectum.gateway.api.live.window import Window
from tectum.runtime.errors import Overloaded, Unavailable
from tectum.runtime.tasks import Signal

_RETRY_SECONDS = 1


class StandingQuestion:
    def __init__(
        self, ask: Ask, answerer: Answerer, progress: Signal, is_ending: Callable[[], bool]
    ) -> None:
        if ask.question.only_changes and ask.options.seed is None:
            # Otherwise the answer would change by chance, while the scene stays as it is.
            seeded = ask.options.model_copy(update={"seed": secrets.randbits(63)})
            ask = replace(ask, options=seeded)
        self._ask = ask
        self._answerer = answerer
        self._progress = progress
        self._is_ending = is_ending
        self._interval: asyncio.TimerHandle | None = None  # None once it has passed.
        self._answered: Window | None = None
        self._last_text: str | None = None

    async def run(self) -> None:
        """Until the session ends, and its last frames have been asked about."""
        await self._answerer.calls.check_ask(self._ask)
        try:
            is_last_turn = False
            while not is_last_turn:
                await self._progress.until(lambda: self._is_due() or self._is_ending())
                is_last_turn = self._is_ending()
                if self._is_due():
                    await self._ask_once()
        finally:
            self._end_interval()

    def _is_due(self) -> bool:
        question, window = self._ask.question, self._answerer.feed.window
        if not window.frames:
            return False
        has_changed = window is not self._answered
        if self._is_ending():
            return has_changed
        is_time = question.every is not None and self._interval is None
        if has_changed:
            return question.on_change or is_time
        return is_time and not question.only_changes

    async def _ask_once(self) -> None:
        question, sender = self._ask.question, self._answerer.sender
        self._end_interval()
        if question.every is not None:
            loop = asyncio.get_running_loop()
            self._interval = loop.call_later(question.every, self._end_interval)
        try:
            answer, self._answered = await asyncio.create_task(self._answerer.answer(self._ask))
        except (Overloaded, Unavailable) as error:
            if self._is_ending():
                raise
            await sender.send(Failure(error, question.id, will_retry=True))
            await asyncio.sleep(error.retry_after if type(error) is Overloaded else _RETRY_SECONDS)
            self._end_interval()
            return
        if not (question.only_changes and answer.text == self._last_text):
            self._last_text = answer.text
            await sender.send(answer)

    def _end_interval(self) -> None:
        if self._interval:
            self._interval.cancel()
            self._interval = None
            self._progress.notify()
