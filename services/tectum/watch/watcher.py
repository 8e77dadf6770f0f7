"""Sends a feed's pictures and yields a question's answers, over as many sessions as it takes."""

import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache

from tectum.client import FrameEvent, SamplingParams, WatchAnswer, WatchSession
from tectum.client.watch_messages import StandingOptions
from tectum.runtime.errors import (
    InvalidRequest,
    NotFound,
    Overloaded,
    RequestError,
    Unauthenticated,
    Unavailable,
)
from tectum.watch.backoff import Backoff
from tectum.watch.feed import Feed, Picture

_POLL_SECONDS = 0.2
_RESEND_SECONDS = 1


@dataclass(frozen=True)
class WatchedQuestion:
    text: str
    sampling: SamplingParams
    options: StandingOptions


class Watcher:
    """It has one picture on its way at a time, and then takes the newest, so that none queues."""

    def __init__(
        self,
        connect: Callable[[], AbstractContextManager[WatchSession]],
        feed: Feed,
        question: WatchedQuestion,
        tell: Callable[[str], None],
    ) -> None:
        self._connect, self._feed, self._question = connect, feed, question
        self._tell = tell
        self._tell_once = cache(tell)
        self._backoff = Backoff()
        self._window: dict[int, Picture] = {}  # By their indexes in the session.
        self._last_sent = -1  # The number of the last picture that had its event.
        self._last_answer: WatchAnswer | None = None

    def answers(self) -> Generator[WatchAnswer, None, None]:
        """It ends with the source. What trying again cannot mend raises its `RequestError`."""
        has_connected = False
        while True:
            session = None
            try:
                with self._connect() as session:
                    if has_connected:
                        self._restore_window(session)
                        self._tell(f"the gateway is back, with {len(self._window)} frames restored")
                    has_connected = True
                    yield from self._answers_in(session)
                    return
            except (RequestError, TimeoutError) as error:
                if not has_connected or not _may_pass(error, session):
                    raise
                pause = self._backoff.next_pause()
                self._tell(f"lost the gateway: {error}; trying again in {pause:.1f} s")
                time.sleep(pause)

    def _restore_window(self, session: WatchSession) -> None:
        restored: dict[int, Picture] = {}
        for picture in self._window.values():
            event = session.send(picture.jpeg, time=picture.time, keep=True).result()
            restored = _window_after(restored, picture, event)
        self._window = restored

    def _answers_in(self, session: WatchSession) -> Generator[WatchAnswer, None, None]:
        question = self._question
        answers = session.keep_asking(question.text, question.sampling, **question.options)
        leaving = threading.Event()
        with ThreadPoolExecutor(1) as thread:
            sender = thread.submit(self._send_pictures, session, leaving)
            sender.add_done_callback(lambda _: session.close())
            try:
                for answer in answers:
                    if self._is_news(answer):
                        self._last_answer = answer
                        yield answer
            finally:
                leaving.set()
                session.close()
        sender.result()

    def _is_news(self, answer: WatchAnswer) -> bool:
        """A new session does not know what the last one has answered."""
        last, options = self._last_answer, self._question.options
        if last is None:
            return True
        if options.get("only_changes"):
            return answer.text != last.text
        return options.get("every") is not None or answer.times != last.times

    def _send_pictures(self, session: WatchSession, leaving: threading.Event) -> None:
        self._feed.is_wanted.set()
        try:
            while not leaving.is_set():
                try:
                    picture = self._feed.newer_than(self._last_sent, _POLL_SECONDS)
                except TimeoutError:
                    continue
                if picture is None:
                    session.end()
                    return
                try:
                    self._send(session, picture)
                except RequestError as error:
                    if session.failure or leaving.is_set() or isinstance(error, InvalidRequest):
                        raise
                    self._tell(f"the frame at {picture.time:.1f} s failed: {error}")
                    if not isinstance(error, Overloaded | Unavailable):
                        self._last_sent = picture.number  # Sent again, it would fail again.
                    leaving.wait(_RESEND_SECONDS)
        finally:
            self._feed.is_wanted.clear()

    def _send(self, session: WatchSession, picture: Picture) -> None:
        event = session.send(picture.jpeg, time=picture.time).result()
        if picture.number > self._last_sent + 1 and self._last_sent >= 0:
            self._tell_once("some frames were skipped for newer ones, as the server was behind")
        self._last_sent = picture.number
        self._window = _window_after(self._window, picture, event)
        self._backoff.reset()


def _window_after(
    window: dict[int, Picture], picture: Picture, event: FrameEvent
) -> dict[int, Picture]:
    if not event.kept:
        return window
    kept = window | {event.index: picture}
    return {index: kept[index] for index in kept if index >= (event.window_start or 0)}


def _may_pass(error: Exception, session: WatchSession | None) -> bool:
    """Whether a new session may do better. `session` is None if it was the start that failed."""
    if session is None:
        return not isinstance(error, InvalidRequest | NotFound | Unauthenticated)
    return error is session.failure or isinstance(error, Overloaded | Unavailable | TimeoutError)
