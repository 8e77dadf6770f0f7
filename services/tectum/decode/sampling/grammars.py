"""Structured outputs with llguidance: compiling a grammar, and its bitmask of allowed tokens.

Compiling can be slow, so it has threads of its own and never holds up a step.
"""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.loading.vocabulary import load_tokenizer, stop_token_ids
from tectum.runtime.errors import InvalidRequest

_COMPILING_THREADS = 2


class LlguidanceMatcher:
    def __init__(self, matcher: LLMatcher, vocab_size: int) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size

    def allowed_tokens(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint8)
        if self._matcher.is_error():
            reason = " ".join(self._matcher.get_error().partition("\n  ")[0].split())[:400]
            raise InvalidRequest(f"the schema or pattern cannot be followed: {reason}")
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)

    def accept(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)  # If this fails, `allowed_tokens` reports it.

    def copy(self) -> "LlguidanceMatcher":
        return LlguidanceMatcher(self._matcher.deep_copy(), self._vocab_size)


class GrammarCompiler:
    def __init__(self, checkpoint: Checkpoint, vocab_size: int) -> None:
        self._checkpoint = checkpoint
        self._vocab_size = vocab_size
        self._threads = ThreadPoolExecutor(_COMPILING_THREADS, "grammar")
        self._loading = threading.Lock()

    async def compile(self, grammar: str) -> LlguidanceMatcher:
        return await asyncio.get_running_loop().run_in_executor(
            self._threads, self._compile, grammar
        )

    def _compile(self, grammar: str) -> LlguidanceMatcher:
        with self._loading:
            tokenizer = self._tokenizer
        limits = LLParserLimits(verbose_errors=False)
        matcher = LlguidanceMatcher(
            LLMatcher(tokenizer, grammar, log_level=0, limits=limits), self._vocab_size
        )
        matcher.allowed_tokens()  # The first mask is the slowest, and reports a bad grammar.
        return matcher

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        """It takes a second and a lot of memory, so it is built when a request first needs it."""
        reference = load_tokenizer(self._checkpoint)
        raw = reference.backend_tokenizer
        size = max(self._vocab_size, max(raw.get_vocab().values()) + 1)
        return LLTokenizer(raw.to_str(), size, sorted(stop_token_ids(self._checkpoint, reference)))
