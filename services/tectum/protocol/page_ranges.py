"""The pages that a request chooses of a document, written as in a print dialog: "1-3,7,10-"."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

from tectum.runtime.errors import InvalidRequest, quoted

_MAX_CHARACTERS = 2**14  # Enough to list a thousand pages one by one.
_RANGE = re.compile(r"\s*(\d{1,9})\s*(?:([-\N{EN DASH}])\s*(\d{1,9})?\s*)?")
_TO_THE_END = 10**9


@dataclass(frozen=True, slots=True)
class PageRanges:
    """Each range has its first and its last page, counted from 1 as in a viewer."""

    ranges: tuple[tuple[int, int], ...]

    @classmethod
    def parse(cls, given: str | int | Sequence[int]) -> Self:
        text = ",".join(map(str, given)) if isinstance(given, list | tuple | range) else str(given)
        if len(text) > _MAX_CHARACTERS:
            raise InvalidRequest(
                f"pages has {len(text)} characters, over the limit of {_MAX_CHARACTERS}"
            )
        ranges = [_range(piece, given) for piece in text.split(",")]
        for (_, last), (first, _) in pairwise(sorted(ranges)):
            if first <= last:
                raise InvalidRequest(f"pages is {quoted(given)}, which has page {first} twice")
        return cls(tuple(ranges))

    def __str__(self) -> str:
        return ",".join(
            f"{first}-{'' if last == _TO_THE_END else last}" for first, last in self.ranges
        )

    def numbers(self, page_count: int) -> list[int]:
        """In the order in which they were written."""
        numbers: list[int] = []
        for first, last in self.ranges:
            if first > page_count:
                raise InvalidRequest(f"pages asks for page {first}, but the last is {page_count}")
            # A range may end past the last page, so that "1-2" suits every file of a folder.
            numbers += range(first, min(last, page_count) + 1)
        return numbers


ALL_PAGES = PageRanges(((1, _TO_THE_END),))


def _range(text: str, whole: object) -> tuple[int, int]:
    if match := _RANGE.fullmatch(text):
        first = int(match[1])
        last = int(match[3] or _TO_THE_END) if match[2] else first
        if 1 <= first <= last:
            return first, last
    raise InvalidRequest(
        f"pages is {quoted(whole)}, and must be page numbers from 1 and rising ranges of them, "
        "such as '1-3,7,10-'"
    )
