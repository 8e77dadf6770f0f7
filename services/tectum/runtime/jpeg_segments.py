"""The segments of a JPEG, as they lie in the file, and whether its scans are all there."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

START_OF_IMAGE, END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"
START_OF_SCAN = 0xDA
_STARTS_OF_FRAME = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
PROGRESSIVE_FRAMES = frozenset({0xC2, 0xC6, 0xCA, 0xCE})
_COEFFICIENTS = 64
_MAX_SEGMENTS = 2**16
_SEGMENTS_BEFORE_FRAME = 64  # Far more than a camera writes.
# The markers that have a segment, and the end of the image. Anything else between is junk.
_MARKER = re.compile(rb"\xff[\xc0-\xc7\xc9-\xcf\xd9-\xef\xfe]")


@dataclass(frozen=True)
class JpegSegment:
    marker: int
    body: memoryview
    whole: memoryview  # With its marker and length, and a scan's coded data.


def jpeg_segments(data: bytes) -> Iterator[JpegSegment]:
    """Those of the first image, without the junk between them. The last may be cut short."""
    view = memoryview(data)
    found = _MARKER.search(data)
    for _ in range(_MAX_SEGMENTS):
        if found is None or found[0] == END_OF_IMAGE:
            return
        start, marker = found.start(), found[0][1]
        body_end = start + 2 + max(2, int.from_bytes(data[start + 2 : start + 4]))
        found = _MARKER.search(data, body_end)
        end = body_end
        if marker == START_OF_SCAN:
            end = found.start() if found else len(data)
        yield JpegSegment(marker, view[start + 4 : body_end], view[start:end])


def frame_header(start: bytes) -> JpegSegment | None:
    """The segment that has the picture's size, if it is among the first few of a file's start."""
    segments = itertools.islice(jpeg_segments(start), _SEGMENTS_BEFORE_FRAME)
    return next((segment for segment in segments if segment.marker in _STARTS_OF_FRAME), None)


def has_every_scan(segments: Sequence[JpegSegment]) -> bool:
    """A progressive JPEG that is cut between two scans decodes without an error, but blurred."""
    frame = next((segment for segment in segments if segment.marker in _STARTS_OF_FRAME), None)
    if frame is None:
        return False
    missing = {component: set(range(_COEFFICIENTS)) for component in frame.body[6::3]}
    for scan in segments:
        if scan.marker != START_OF_SCAN or len(scan.body) < 6:
            continue
        first, last, bits = scan.body[-3:]
        if frame.marker not in PROGRESSIVE_FRAMES:
            first, last, bits = 0, _COEFFICIENTS - 1, 0
        if bits & 0x0F == 0:  # The scan brings its coefficients' last bit.
            for component in missing.keys() & set(scan.body[1:-3:2]):
                missing[component] -= set(range(first, last + 1))
    return not any(missing.values())
