"""Messages that are serialized by hand, against protobuf's own parser."""

import numpy as np
import pytest

from tectum.protocol import wire
from tectum.protocol.plan import Pixels
from tectum.v1.encoder_pb2 import EncodeRequest, PixelChunk


# The widths put a length on each side of where its varint grows, and of a chunk's end.
@pytest.mark.parametrize("width", [1, 38, 42, 43, 5458, 5461, 5462, 349525, 349526, 700000])
@pytest.mark.parametrize("layout", [(), (0, 300)])
def test_pixels_are_serialized_as_the_encoder_parses_them(width, layout):
    rgb = np.random.default_rng(0).integers(256, size=(1, 1, width, 3), dtype=np.uint8)
    expected = [
        EncodeRequest(pixels=PixelChunk(frames=1, height=1, width=width, layout=layout, data=data))
        for data in wire.chunks(rgb.tobytes())
    ]
    requests = wire.serialized_pixel_requests(Pixels(rgb, layout))
    assert [EncodeRequest.FromString(request) for request in requests] == expected
