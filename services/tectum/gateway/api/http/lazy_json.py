"""JSON that is built while it is sent, so that a large answer is never held or encoded whole."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from json import JSONEncoder
from typing import Any, TypeVar

T = TypeVar("T")

NUMBERS_STEP = 4096  # So many numbers are encoded in a few milliseconds.


@dataclass(frozen=True)
class LazyArray:
    elements: Iterable[Any]
    step: int  # So many elements are built and encoded at a time.


@dataclass(frozen=True)
class RawJson:
    """It is sent as it was written. Parsing would round numbers, and merge keys that repeat."""

    text: str


def token_id_array(token_ids: Iterable[int]) -> LazyArray:
    return LazyArray(map(int, token_ids), NUMBERS_STEP)


def array_of(convert: Callable[[T], Any], items: Sequence[T], step: int) -> list[Any] | LazyArray:
    """A plain list if it is short, as it is in nearly every chunk of a stream."""
    elements = map(convert, items)
    return list(elements) if len(items) <= step else LazyArray(elements, step)


def encode_in_pieces(value: Any, encoder: JSONEncoder) -> Iterator[str]:
    if isinstance(value, RawJson):
        yield value.text
        return
    if isinstance(value, LazyArray):
        elements = iter(value.elements)
        steps = iter(lambda: list(islice(elements, value.step)), [])
        yield from _joined("[", (_elements(step, encoder) for step in steps), "]")
        return
    try:
        yield encoder.encode(value)
    except TypeError:  # There is a lazy array, or raw JSON, somewhere inside it.
        if isinstance(value, list):
            yield from _joined("[", [_elements(value, encoder)], "]")
        else:
            members = (_member(name, member, encoder) for name, member in value.items())
            yield from _joined("{", members, "}")


def _elements(elements: list[Any], encoder: JSONEncoder) -> Iterator[str]:
    """Without the brackets around them."""
    try:
        yield encoder.encode(elements)[1:-1]
    except TypeError:
        yield from _joined("", (encode_in_pieces(element, encoder) for element in elements), "")


def _member(name: str, value: Any, encoder: JSONEncoder) -> Iterator[str]:
    yield f"{encoder.encode(name)}:"
    yield from encode_in_pieces(value, encoder)


def _joined(opening: str, parts: Iterable[Iterator[str]], closing: str) -> Iterator[str]:
    yield opening
    for index, part in enumerate(parts):
        if index:
            yield ","
        yield from part
    yield closing
