"""Requests with new text, so that no cache helps them."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tectum.batch.files import CHAT_ROUTE

Message = dict[str, Any]
WORDS = [
    "river",
    "stone",
    "market",
    "window",
    "garden",
    "engine",
    "letter",
    "orange",
    "bridge",
    "winter",
    "table",
    "music",
]


@dataclass(frozen=True)
class BenchRequest:
    route: str
    body: dict[str, Any]


def prose(words: int) -> str:
    return f"Note {random.getrandbits(32)}: " + " ".join(random.choices(WORDS, k=words))


def user(*parts: str | Message) -> Message:
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": "user", "content": content}


def text(words: int) -> Iterator[Message]:
    while True:
        yield user(prose(words))


def synthetic_request(message: Message, output_tokens: int) -> BenchRequest:
    """Every answer has the same length, so that servers and runs can be compared."""
    fields = {"max_tokens": output_tokens, "temperature": 0, "ignore_eos": True}
    return BenchRequest(CHAT_ROUTE, {"messages": [message], **fields})
