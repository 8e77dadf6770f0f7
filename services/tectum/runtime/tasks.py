"""Coroutines that run together, and none of which outlives the call that started them."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from typing import Any


class Signal:
    """Tasks wait for conditions on some shared state, and whoever changes that state notifies them.

    It is `asyncio.Condition` without the lock, so that a plain function or a timer can notify.
    """

    def __init__(self) -> None:
        self._changed = asyncio.Event()

    def notify(self) -> None:
        self._changed.set()

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()


async def run_all(coroutines: Iterable[Coroutine[Any, Any, None]]) -> None:
    """Run all of them to their ends. If one raises, cancel the rest and raise its error."""
    for error in await _run_together(coroutines, asyncio.FIRST_EXCEPTION):
        if error:
            raise error


async def run_until_first_ends(*coroutines: Coroutine[Any, Any, None]) -> None:
    """End as the first of them does. If several end at once, the one that is listed first wins."""
    error, *_ = await _run_together(coroutines, asyncio.FIRST_COMPLETED)
    if error:
        raise error


async def _run_together(
    coroutines: Iterable[Coroutine[Any, Any, None]], return_when: str
) -> list[BaseException | None]:
    """The outcomes of those that ended by themselves, once the rest have been cancelled."""
    tasks = []
    try:
        for coroutine in coroutines:
            tasks.append(asyncio.create_task(coroutine))
            if len(tasks) > 2:
                await asyncio.sleep(0)  # Starting hundreds at once would hold up other streams.
        done, _ = await asyncio.wait(tasks, return_when=return_when)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return [task.exception() for task in tasks if task in done]
