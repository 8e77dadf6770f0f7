"""Frames are made here from their YCbCr values, and must look as a player shows them."""

import av
import numpy as np
import pytest
from PIL import Image

from tectum.runtime.errors import InvalidRequest
from tectum.runtime.video_frames import FrameConverter
from tests.gateway.media.image_files import linear_profile, png_chunk, shown, with_chunks
from tests.support.media import encode, picture

BT709, UNSPECIFIED, BT2020, DISPLAY_P3, LINEAR, PQ, HLG = 1, 2, 9, 12, 8, 16, 18


def flat_frame(rgb, primaries, transfer, matrix=BT2020, alpha=None):
    """Ten bits, in narrow range, by BT.2020's matrix."""
    red, _, blue = signal = np.array(rgb) / 255
    luma = np.dot((0.2627, 0.6780, 0.0593), signal)
    values = [
        64 + 876 * luma,
        512 + 896 * (blue - luma) / 1.8814,
        512 + 896 * (red - luma) / 1.4746,
    ]
    if alpha is not None:
        values.append(1023 * alpha)
    frame = av.VideoFrame(18, 16, "yuv420p10le" if alpha is None else "yuva420p10le")
    for plane, value in zip(frame.planes, values, strict=True):
        plane.update(np.full(plane.buffer_size // 2, round(value), "<u2").tobytes())
    frame.color_primaries, frame.color_trc, frame.colorspace = primaries, transfer, matrix
    return frame


def displayed(frame, converter=None):
    converter = converter or FrameConverter(None, 10**6)
    return np.asarray(converter.to_image(frame)).astype(int)


@pytest.mark.parametrize(
    ("primaries", "transfer"),
    [(BT2020, PQ), (BT2020, HLG), (BT2020, BT709), (DISPLAY_P3, BT709), (BT709, LINEAR)],
)
@pytest.mark.parametrize("rgb", [(148, 148, 148), (140, 120, 100), (60, 70, 80)], ids=str)
def test_a_frame_looks_like_a_still_with_the_same_tags(primaries, transfer, rgb):
    tags = png_chunk(b"cICP", bytes([primaries, transfer, 0, 1]))
    still = shown(with_chunks(encode(Image.new("RGB", (18, 16), rgb)), tags))
    assert np.array_equal(displayed(flat_frame(rgb, primaries, transfer)), still)
    assert not np.array_equal(still[0, 0], rgb) or (len(set(rgb)) == 1 and transfer == BT709)


@pytest.mark.parametrize("tag", [0, BT709, UNSPECIFIED, 4, 5, 6])
def test_the_tags_of_ordinary_video_change_no_pixel(tag):
    frame = av.VideoFrame.from_image(picture(0)).reformat(format="yuv420p")
    plain = frame.to_ndarray(format="rgb24")
    frame.color_primaries = frame.color_trc = tag
    assert np.array_equal(displayed(frame), plain)


def test_tags_that_change_within_a_video_are_followed():
    converter = FrameConverter(None, 10**6)
    for tags in [(BT2020, PQ), (BT709, BT709), (BT2020, HLG), (BT2020, PQ)]:
        frame = flat_frame((140, 120, 100), *tags)
        assert np.array_equal(displayed(frame, converter), displayed(frame))


@pytest.mark.parametrize("matrix", [UNSPECIFIED, 3, 10], ids=["none", "reserved", "constant"])
def test_bt2020_video_gets_its_matrix_whatever_the_tag(matrix):
    frames = (flat_frame((140, 120, 100), BT2020, HLG, each) for each in (matrix, BT2020))
    assert np.array_equal(*map(displayed, frames))


def test_a_matrix_that_is_not_read_is_named():
    with pytest.raises(InvalidRequest, match="coded as ICtCp"):
        displayed(flat_frame((0, 0, 0), BT2020, PQ, matrix=14))


@pytest.mark.parametrize("tags", [(BT709, BT709), (BT2020, PQ)], ids=["sdr", "hdr"])
@pytest.mark.parametrize(("alpha", "grey"), [(0, 255), (0.5, 127), (1, 0)])
def test_alpha_is_blended_on_white(tags, alpha, grey):
    assert np.abs(displayed(flat_frame((0, 0, 0), *tags, alpha=alpha)) - grey).max() <= 1


def test_a_frame_with_a_profile_looks_like_the_still():
    data = encode(picture(0), icc_profile=linear_profile())
    (frame,) = av.CodecContext.create("png", "r").decode(av.Packet(data))
    assert np.array_equal(displayed(frame), shown(data))
