"""Runs texts through a grammar as decode would."""

from tectum.gateway.prompt.tokenizer import ChatTokenizer
from tectum.models.loading.checkpoint import Checkpoint
from tectum.protocol.grammar import compile_grammar, grammar_tokenizer


class Vocabulary:
    def __init__(self, folder):
        self.tokenizer = tokenizer = ChatTokenizer(Checkpoint(folder))
        self.eos = min(tokenizer.stop_token_ids)
        self._size = tokenizer.backend.get_vocab_size()
        self._compiled = grammar_tokenizer(tokenizer.backend, self._size, tokenizer.stop_token_ids)

    def ids(self, text):
        return self.tokenizer.encode_raw(text, add_special_tokens=False)

    def matcher(self, grammar):
        return compile_grammar(grammar, self._compiled, self._size)

    def allows(self, grammar, text):
        """Whether the text may be the whole output."""
        matcher = self.matcher(grammar)
        for token_id in [*self.ids(text), self.eos]:
            if not matcher.allowed_tokens()[token_id]:
                return False
            matcher.accept(token_id)
        return True
