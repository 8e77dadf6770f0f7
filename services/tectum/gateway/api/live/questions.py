"""A session's open questions, each in a task of its own."""

import asyncio

from tectum.gateway.api.live.answers import Answerer
from tectum.gateway.api.live.events import Answer, Failure
from tectum.gateway.api.live.messages import Ask
from tectum.gateway.api.live.standing import StandingQuestion
from tectum.runtime import rpc
from tectum.runtime.errors import InvalidRequest, Overloaded, quoted
from tectum.runtime.tasks import Signal

MAX_OPEN_QUESTIONS = 64


class Questions:
    def __init__(self, answerer: Answerer, progress: Signal) -> None:
        self._answerer = answerer
        self._progress = progress
        self._is_ending = False
        self._tasks: dict[asyncio.Task[None], Ask] = {}
        self._by_id: dict[str, asyncio.Task[None]] = {}

    def __len__(self) -> int:
        return len(self._tasks)

    @property
    def client_awaits_answer(self) -> bool:
        return any(not ask.question.is_standing for ask in self._tasks.values())

    def add(self, ask: Ask) -> None:
        question = ask.question
        if question.id in self._by_id:
            raise InvalidRequest(f"the id {quoted(question.id)} is that of an open question")
        if len(self._tasks) >= MAX_OPEN_QUESTIONS:
            raise Overloaded(f"the session has its limit of {MAX_OPEN_QUESTIONS} open questions")
        self._answerer.calls.session.account.hold_bytes(ask.nbytes)
        after_frames = self._answerer.feed.num_received if question.wait_for_frames else 0
        task = asyncio.create_task(self._run(ask, after_frames))
        task.add_done_callback(self._remove)
        self._tasks[task] = ask
        self._by_id[question.id] = task

    def cancel(self, question_id: str) -> None:
        if task := self._by_id.pop(question_id, None):
            task.cancel()

    async def finish(self) -> None:
        """Until all are answered. A standing question is asked once more, if the window is new."""
        self._is_ending = True
        self._progress.notify()
        await self._progress.until(lambda: not self._tasks)

    async def close(self) -> None:
        self._by_id.clear()
        for task in self._tasks:
            task.cancel()
        await self.finish()

    async def _run(self, ask: Ask, after_frames: int) -> None:
        last_event: Answer | Failure | None = None
        try:
            if ask.question.is_standing:
                await StandingQuestion(
                    ask, self._answerer, self._progress, lambda: self._is_ending
                ).run()
            else:
                last_event, _ = await self._answerer.answer(ask, after_frames=after_frames)
        except Exception as cause:
            last_event = Failure(rpc.report(cause), ask.question.id)
        # The client may use the id again as soon as it has the last event.
        if self._by_id.get(ask.question.id) is asyncio.current_task():
            del self._by_id[ask.question.id]
        if last_event:
            await self._answerer.sender.send(last_event)

    def _remove(self, task: asyncio.Task[None]) -> None:
        self._answerer.calls.session.account.release_bytes(self._tasks.pop(task).nbytes)
        self._progress.notify()
