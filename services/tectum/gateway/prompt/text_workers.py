"""Runs work on a request's text: on a thread if the text is short, and otherwise in a worker.

A thread still shares the GIL and the memory of the gateway, so it gets only work that is sure to be
small. A grammar always goes to a worker, because a short one can crash the compiler too.
"""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from cachetools import LRUCache

from tectum.gateway.prompt.renderer import PromptRenderer
from tectum.gateway.workers.job import CpuLimit, Job, Link
from tectum.gateway.workers.pool import WorkerPool
from tectum.gateway.workers.zygote import Zygote
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import RegisteredModel
from tectum.protocol.digest import digest
from tectum.protocol.grammar import TRIAL_STACK_BYTES, compile_grammar
from tectum.protocol.place import Place
from tectum.runtime.settings import Settings

T = TypeVar("T")
TextWork = Callable[[PromptRenderer], T]

# Work on this little costs the event loop less than handing it to a thread and back.
_TINY_BYTES = 1024
# A body is held as it came, as text, and as the bytes of its files.
_COPIES_OF_FILES = 4
# Text and JSON take far more than their size. A request of over this size is taken to be files.
_MOST_TEXT_BYTES = 16 * 2**20
_BYTES_PER_TEXT_BYTE = 40
_GRAMMAR_BYTES = 512 * 2**20
_REMEMBERED_GRAMMARS = 2**14


class TextWorkers:
    def __init__(
        self,
        model: RegisteredModel,
        settings: Settings,
        pool: WorkerPool,
        job_modules: Sequence[str] = (),
    ) -> None:
        """`job_modules` are those of the APIs, which have the functions that parse a body."""
        self.renderer = PromptRenderer(model, settings)
        load = partial(_load_renderer, model.checkpoint, settings, self.renderer.tokenizer.secret)
        self.zygote = Zygote(job_modules, load)
        self._pool = pool
        self._cpu_limit = CpuLimit(settings.max_grammar_seconds, "--max-grammar-seconds")
        self._safe_grammars: LRUCache[bytes, bool] = LRUCache(_REMEMBERED_GRAMMARS)

    async def run(self, work: TextWork[T], place: Place, *, nbytes: int, is_short: bool) -> T:
        if is_short and nbytes <= _TINY_BYTES:
            return work(self.renderer)
        if is_short:
            return await asyncio.to_thread(work, self.renderer)
        factor = _BYTES_PER_TEXT_BYTE if nbytes <= _MOST_TEXT_BYTES else _COPIES_OF_FILES
        job = Job("reading the request", partial(_with_renderer, work), nbytes, factor * nbytes)
        return await self._pool.run(job, self.zygote, place)

    async def check_grammar(self, grammar: str, place: Place) -> None:
        """Refuse a grammar that is wrong, or that would crash or hold up a decode pod."""
        key = digest(grammar.encode(errors="replace"))
        if not self._safe_grammars.get(key):
            job = Job(
                "compiling the schema or pattern",
                partial(_try_grammar, grammar),
                len(grammar),
                most_memory=_GRAMMAR_BYTES,
                cached=partial(self._safe_grammars.get, key),
                cpu_limit=self._cpu_limit,
            )
            self._safe_grammars[key] = await self._pool.run(job, self.zygote, place)


def _load_renderer(checkpoint: Checkpoint, settings: Settings, secret: str) -> PromptRenderer:
    renderer = PromptRenderer(RegisteredModel(checkpoint), settings, secret)
    _ = renderer.grammar_tokenizer  # Built now, so that all workers share one.
    return renderer


def _with_renderer(work: TextWork[T], link: Link) -> T:
    return work(link.preloaded)


def _try_grammar(grammar: str, link: Link) -> bool:
    renderer: PromptRenderer = link.preloaded

    def compile_and_drop() -> None:
        compile_grammar(
            grammar, renderer.grammar_tokenizer, renderer.spec.decoder.vocab_size
        ).copy()

    threading.stack_size(TRIAL_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(compile_and_drop).result()
    return True
