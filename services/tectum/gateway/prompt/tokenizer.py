"""The model's tokenizer, used so that a client's text never becomes a control token.

1. Before the chat template sees a client's text, `escape` puts a secret marker inside anything in
   it that reads as a control token.
2. So every control token in the rendered prompt is the template's or the family's own.
   `encode_rendered` replaces each with a secret alias, and takes the markers out again.
3. The result goes to a copy of the tokenizer that knows control tokens only by their aliases.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping

from tokenizers import AddedToken, Tokenizer

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.loading.vocabulary import load_tokenizer, stop_token_ids
from tectum.protocol.limits import check_prompt_length
from tectum.runtime.errors import InvalidRequest

# Tokenizing takes over a hundred bytes for each character, so a long text is first counted in
# pieces of this length. A cut adds a few tokens to the count at most.
_PIECE_CHARACTERS = 2**16
_TOKENS_PER_CUT = 16


class ChatTokenizer:
    def __init__(
        self, checkpoint: Checkpoint, placeholders: Collection[str] = (), secret: str = ""
    ) -> None:
        """Two processes that work on one prompt must have the same secret."""
        self.hf = load_tokenizer(checkpoint)  # transformers' tokenizer, which applies templates.
        self.backend: Tokenizer = self.hf.backend_tokenizer
        self.max_token_length = max(len(token) for token in self.backend.get_vocab())
        self.stop_token_ids = stop_token_ids(checkpoint, self.hf)
        self.audio_token: str = self.hf.special_tokens_map.get("audio_token", "")

        control_tokens = {
            token_id: token
            for token_id, token in self.backend.get_added_tokens_decoder().items()
            if token.special or token.content in placeholders
        }
        self.secret = secret = secret or secrets.token_hex(12)
        # Plain letters and digits, so that it passes through a template's tojson unchanged.
        self._marker = f"z{secret}"
        self._aliases = {
            token.content: f"\ue001{secret}:{token_id}\ue001"
            for token_id, token in control_tokens.items()
        }
        self._control_token = re.compile(any_of(self._aliases))

        reserved = {*self._aliases, *placeholders}
        self._reserved_first_character = re.compile(f"(?={any_of(reserved)}).", re.DOTALL)
        self._reserved_prefixes = {word[:end] for word in reserved for end in range(1, len(word))}
        self._max_reserved_length = max((len(word) for word in reserved), default=0)

        self._aliased = _with_aliases(self.backend, control_tokens.values(), self._aliases)
        self._real_ids = {
            self._aliased.token_to_id(self._aliases[token.content]): token_id
            for token_id, token in control_tokens.items()
        }

    def is_control(self, text: str) -> bool:
        return text in self._aliases

    def escape(self, text: str) -> str:
        """Break up every control token and placeholder in a client's text."""
        text = self._reserved_first_character.sub(lambda match: match[0] + self._marker, text)
        # The text may end in the first half of one, which the next part would complete. Trailing
        # whitespace does not keep the halves apart, because templates may trim it.
        end = len(text.rstrip())
        for start in range(max(0, end - self._max_reserved_length), end):
            if text[start:end] in self._reserved_prefixes:
                return text[:end] + self._marker + text[end:]
        return text

    def disguise(self, word: str) -> str:
        """For a template it is another word, and for the model the same."""
        return word + self._marker

    def unescape(self, text: str) -> str:
        return text.replace(self._marker, "")

    def encode_rendered(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """Encode what the chat template made of escaped text."""
        add_special_tokens = add_special_tokens and not self._starts_with_bos(text)
        text = self._control_token.sub(lambda match: self._aliases[match[0]], text)
        ids = _encode(self._aliased, self.unescape(text), add_special_tokens=add_special_tokens)
        return [self._real_ids.get(token_id, token_id) for token_id in ids]

    def encode_raw(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Encode a prompt in which the client writes its own control tokens."""
        add_special_tokens = add_special_tokens and not self._starts_with_bos(text)
        return _encode(self.backend, text, add_special_tokens=add_special_tokens)

    def check_length(self, text: str, max_model_len: int) -> None:
        """Refuse a text that is surely too long, after tokenizing only a context's worth of it."""
        check_prompt_length(len(text) // self.max_token_length, max_model_len, counted_all=False)
        tokens = 0
        for end in range(_PIECE_CHARACTERS, len(text), _PIECE_CHARACTERS):
            start = end - _PIECE_CHARACTERS
            if tokens + len(text) - start <= max_model_len:
                return  # Tokenizing all of it costs about what a context's worth would.
            piece = text[start:end]
            tokens += len(_encode(self.backend, piece, add_special_tokens=False)) - _TOKENS_PER_CUT
            check_prompt_length(tokens, max_model_len, counted_all=False)

    def _starts_with_bos(self, text: str) -> bool:
        return bool(self.hf.bos_token) and text.startswith(self.hf.bos_token)


def check_token_ids(token_ids: Collection[int], vocab_size: int, where: str) -> None:
    for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
        if not 0 <= token_id < vocab_size:
            raise InvalidRequest(
                f"token id {token_id} in {where} is outside the vocabulary of {vocab_size}"
            )


def any_of(words: Iterable[str]) -> str:
    """A pattern that matches any of the words, the longest first. With none, it never matches."""
    longest_first = sorted(words, key=len, reverse=True)
    return "|".join(re.escape(word) for word in longest_first) or "(?!)"


def _with_aliases(
    tokenizer: Tokenizer, control_tokens: Collection[AddedToken], aliases: Mapping[str, str]
) -> Tokenizer:
    """A copy that reads a control token's text as ordinary characters, and its alias as a token."""
    copy: Tokenizer = Tokenizer.from_str(tokenizer.to_str())
    copy.add_special_tokens([token.content for token in control_tokens if not token.special])
    copy.encode_special_tokens = True  # Despite its name, this turns their recognition off.
    copy.add_tokens(
        [
            AddedToken(
                aliases[token.content], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
            )
            for token in control_tokens
        ]
    )
    return copy


def _encode(tokenizer: Tokenizer, text: str, *, add_special_tokens: bool) -> list[int]:
    # Only the batch call releases the GIL.
    return list(tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
