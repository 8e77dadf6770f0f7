"""A prompt cut at its placeholders, so that each item's text and units can go in their place."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from tectum.gateway.prompt.tokenizer import ChatTokenizer, any_of
from tectum.gateway.request import MediaPart, RawPrompt
from tectum.models.planner import MediaKind
from tectum.runtime.errors import InvalidRequest

Placeholders = Mapping[str, MediaKind]


@dataclass(frozen=True)
class Skeleton:
    kinds: Sequence[MediaKind]  # Of each placeholder, in order.
    fill: Callable[[Sequence[str]], list[int]]  # From each placeholder's text to the token ids.

    def match(self, parts: Sequence[MediaPart], subject: str) -> list[int]:
        """Which part goes in each place. A template may put all images before the videos."""
        found, given = Counter(self.kinds), Counter(part.kind for part in parts)
        for kind in MediaKind:
            if found[kind] != given[kind]:
                raise InvalidRequest(
                    f"{subject} has {found[kind]} {kind} placeholders, but the request has "
                    f"{given[kind]} {kind}s"
                )
        numbers = {kind: iter([i for i, p in enumerate(parts) if p.kind is kind]) for kind in given}
        return [next(numbers[kind]) for kind in self.kinds]


def from_text(
    text: str, placeholders: Placeholders, encode: Callable[[str], list[int]]
) -> Skeleton:
    pieces = re.split(f"({any_of(placeholders)})", text)

    def fill(spellings: Sequence[str]) -> list[int]:
        filled = pieces.copy()
        filled[1::2] = spellings
        return encode("".join(filled))

    return Skeleton([placeholders[found] for found in pieces[1::2]], fill)


def from_raw(prompt: RawPrompt, placeholders: Placeholders, tokenizer: ChatTokenizer) -> Skeleton:
    # A placeholder that is not a token, such as SmolVLM's <video>, may just be text.
    kinds = {part.kind for part in prompt.media}
    meant = {
        text: k for text, k in placeholders.items() if k in kinds or tokenizer.is_control(text)
    }
    if isinstance(prompt.content, str):
        encode = partial(tokenizer.encode_raw, add_special_tokens=prompt.add_special_tokens)
        return from_text(prompt.content, meant, encode)

    # With each id as one character, token ids can be searched and joined like text.
    def spell(text: str) -> str:
        return "".join(map(chr, tokenizer.encode_raw(text, add_special_tokens=False)))

    spelled = {spell(text): kind for text, kind in meant.items()}
    by_ids = from_text("".join(map(chr, prompt.content)), spelled, lambda text: [*map(ord, text)])
    return Skeleton(by_ids.kinds, lambda spellings: by_ids.fill([*map(spell, spellings)]))
