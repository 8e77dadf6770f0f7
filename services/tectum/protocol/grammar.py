"""Compiling a grammar. The gateway tries each one in exactly the way that decode will use it."""

from collections.abc import Set

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray
from tokenizers import Tokenizer

from tectum.runtime.errors import InvalidRequest

# llguidance recurses as deep as a schema's references go, and overflowing the stack ends the
# process. So the gateway tries a grammar on a small stack, and decode runs it on a far larger one.
TRIAL_STACK_BYTES = 4 * 2**20
DECODE_STACK_BYTES = 64 * 2**20

# How llguidance words its refusal of a keyword that a lenient schema would have left out.
_UNENFORCEABLE = (
    "Unimplemented keys",
    "Unknown format",
    "oneOf constraints",
    "min/maxProperties",
    "JSON schema: regex parse error",
    "JSON schema: lookarounds",
    "Failed to generate regex for",
    "'multipleOf' has too many digits",
)
_LENIENT_REMEDY = '; with "strict": false, a keyword that cannot be enforced is left out'


class LlguidanceMatcher:
    def __init__(self, matcher: LLMatcher, vocab_size: int, eos_token_ids: Set[int]) -> None:
        self._matcher = matcher
        self._eos_token_ids = eos_token_ids
        self._vocab_size = vocab_size

    def allowed_tokens(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint8)
        if self._matcher.is_error():
            reason = " ".join(self._matcher.get_error().partition("\n  ")[0].split())[:400]
            remedy = _LENIENT_REMEDY if any(words in reason for words in _UNENFORCEABLE) else ""
            raise InvalidRequest(f"the schema or pattern cannot be followed: {reason}{remedy}")
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)

    def accept(self, token_id: int) -> None:
        # Only with ignore_eos does a choice go on after one, and llguidance would allow no more.
        if token_id not in self._eos_token_ids:
            self._matcher.consume_token(token_id)  # If this fails, `allowed_tokens` reports it.

    def copy(self) -> "LlguidanceMatcher":
        return LlguidanceMatcher(self._matcher.deep_copy(), self._vocab_size, self._eos_token_ids)


def grammar_tokenizer(
    tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Set[int]
) -> LLTokenizer:
    size = max(vocab_size, max(tokenizer.get_vocab().values()) + 1)
    return LLTokenizer(tokenizer.to_str(), size, sorted(eos_token_ids))


def compile_grammar(grammar: str, tokenizer: LLTokenizer, vocab_size: int) -> LlguidanceMatcher:
    limits = LLParserLimits(verbose_errors=False)
    matcher = LlguidanceMatcher(
        LLMatcher(tokenizer, grammar, log_level=0, limits=limits),
        vocab_size,
        frozenset(tokenizer.eos_tokens),
    )
    matcher.allowed_tokens()  # The first mask is the slowest, and reports a bad grammar.
    return matcher
