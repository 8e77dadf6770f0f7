"""What `tectum watch` makes of a source, before any server is involved."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from tectum.watch.decoding import LagGuard, with_positions
from tectum.watch.pictures import JpegMaker
from tectum.watch.sources import parse_source
from tests.support.media import clip, picture
from tests.support.video_files import panning, plain_decode, recording


@pytest.mark.parametrize(
    ("address", "name"),
    [
        ("rtsp://admin:secret@camera:554/main", "rtsp://camera:554"),
        ("RTSP://admin:se@cret@[::1]/main", "rtsp://[::1]"),
        ("rtsp://camera/user=admin&password=secret", "rtsp://camera"),
        ("https://camera?token=secret", "https://camera"),
        ("rtsp://admin:sec/ret@camera/main", "the rtsp address"),
    ],
)
def test_the_name_of_an_address_has_no_password(address, name):
    assert parse_source(address).name == name


@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_a_frame_is_turned_as_the_gateway_turns_a_videos(rotation):
    data = clip([picture(0)], frames_per_scene=1, rotation=rotation)
    with av.open(io.BytesIO(data)) as container:
        sent = Image.open(io.BytesIO(JpegMaker(None, 1280).jpeg_of(next(container.decode()))))
    assert np.abs(np.asarray(sent, float) - plain_decode(data)[0]).mean() < 8


@pytest.mark.parametrize(("max_side", "size"), [(1280, (192, 64)), (48, (48, 16))])
def test_a_frame_gets_square_pixels_and_is_scaled_only_down(max_side, size):
    jpeg = JpegMaker(Fraction(2), max_side).jpeg_of(av.VideoFrame.from_image(picture(0)))
    assert Image.open(io.BytesIO(jpeg)).size == size


def test_times_run_on_where_a_streams_timestamps_jump():
    parts = [recording("mpegts", "libx264", panning(10), first=n, bf="0") for n in (50, 0, 9000)]
    with av.open(io.BytesIO(b"".join(parts))) as container:
        stream = container.streams.video[0]
        times = [time for time, _ in with_positions(container.decode(stream), container, stream)]
    assert times == pytest.approx([number / 10 for number in range(30)])


@pytest.mark.parametrize(("seconds_to_decode", "is_told"), [(0.03, False), (0.12, True)])
def test_a_decoder_stays_near_a_live_source_however_slow_it_is(seconds_to_decode, is_told):
    told, decoded = [], []
    guard, now = LagGuard(lambda: told.append(True)), 0.0
    for number in range(5000):  # 25 frames a second, and a keyframe each second.
        arrival = number / 25
        guard.waited(max(0, arrival - now))
        now = max(now, arrival)
        if not guard.skips(number % 25 == 0):
            guard.worked(seconds_to_decode)
            now += seconds_to_decode
            decoded.append(number)
        assert now - arrival < 2
    assert (told, len(decoded) < 5000) == ([True] * is_told, is_told)
    assert decoded[-1] > 4900
