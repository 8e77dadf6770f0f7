"""A photo's memory is reserved from its header, so that its job need not start a second time."""

import pytest

from tectum.gateway.media.images import memory_for_photo, read_image
from tests.support.media import data_url, encode, picture

PHOTO = picture(0, (640, 480))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"icc_profile": bytes(100_000)}])
@pytest.mark.parametrize("as_sent", [bytes, data_url])
def test_the_header_tells_what_decoding_will_require(options, as_sent):
    data, required = encode(PHOTO, "JPEG", **options), []
    read_image(data, 2**28, required.append)
    assert required == [len(data) + memory_for_photo(as_sent(data))]


def test_any_other_file_is_left_to_its_job():
    jpeg = encode(PHOTO, "JPEG")
    cut_in_its_size = jpeg[: jpeg.index(b"\xff\xc0") + 6]
    for source in [encode(PHOTO, "PNG"), cut_in_its_size, b"", "data:;base64,!", "data:,text"]:
        assert memory_for_photo(source) == 0
