"""Structured outputs with llguidance: compiling a grammar, and its bitmask of allowed tokens.

Compiling can be slow, so it has threads of its own and never holds up a step. A gateway has tried
each grammar in a process of its own first, so none that arrives here crashes or takes long.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TypeVar

from llguidance import LLTokenizer

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.loading.vocabulary import load_tokenizer, stop_token_ids
from tectum.protocol.grammar import LlguidanceMatcher, compile_grammar, grammar_tokenizer

T = TypeVar("T")

# Longer grammars have a thread apart, so that the usual ones never queue behind them.
_LONG_GRAMMAR_CHARACTERS = 2**15


class GrammarCompiler:
    def __init__(self, checkpoint: Checkpoint, vocab_size: int) -> None:
        self._checkpoint = checkpoint
        self._vocab_size = vocab_size
        self._for_short = ThreadPoolExecutor(2, "grammar")
        self._for_long = ThreadPoolExecutor(1, "long grammar")
        self._loading = threading.Lock()

    async def compile(self, grammar: str, then: Callable[[LlguidanceMatcher], T]) -> T:
        """`then` runs on the compiling thread too."""
        threads = self._for_long if len(grammar) > _LONG_GRAMMAR_CHARACTERS else self._for_short
        return await asyncio.get_running_loop().run_in_executor(
            threads, lambda: then(self._compile(grammar))
        )

    def _compile(self, grammar: str) -> LlguidanceMatcher:
        with self._loading:
            tokenizer = self._tokenizer
        return compile_grammar(grammar, tokenizer, self._vocab_size)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        """It takes a second and a lot of memory, so it is built when a request first needs it."""
        reference = load_tokenizer(self._checkpoint)
        eos_token_ids = stop_token_ids(self._checkpoint, reference)
        return grammar_tokenizer(reference.backend_tokenizer, self._vocab_size, eos_token_ids)
