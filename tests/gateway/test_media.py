import asyncio
import base64
from fractions import Fraction

import numpy as np
import pytest
from PIL import ExifTags, Image

from tectum.gateway.media.images import decode_image
from tectum.gateway.media.library import MediaLibrary
from tectum.gateway.media.sources import read_source
from tectum.gateway.media.videos import decode_video
from tectum.gateway.request import MediaPart
from tectum.models.checkpoint import Checkpoint
from tectum.models.planner import FrameSampling, MediaKind
from tectum.models.registry import Model
from tectum.runtime.errors import InvalidRequest
from tectum.runtime.settings import Settings
from tests.support.media import clip, encode, picture

MAX_PIXELS = 10**6
PICTURE = picture(0)


@pytest.mark.parametrize(
    "spelling",
    [
        lambda text: f"data:image/png;base64,{text}",
        lambda text: f"DATA:IMAGE/PNG;name=x;BASE64,{text.rstrip('=')}",
        lambda text: f"data:;base64,{text[:76]}\r\n{text[76:]}\n",
        lambda text: "data:image/png;base64," + text.replace("+", "-").replace("/", "_"),
    ],
)
def test_a_data_url_is_read_however_it_is_spelled(spelling):
    data = bytes(range(256))
    assert read_source(spelling(base64.b64encode(data).decode())) == data


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("photo.png", "not supported"),
        ("data:image/png,AAAA", "not supported"),
        ("data:image/png;base64,A!AA", "not valid base64"),
        ("data:image/png;base64,AAé=", "not valid base64"),
        ("data:image/png;base64,", "empty"),
    ],
)
def test_any_other_url_is_refused_with_the_cause(url, cause):
    with pytest.raises(InvalidRequest, match=cause):
        read_source(url)


def test_an_image_is_turned_upright():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    sideways = encode(PICTURE.rotate(90, expand=True), exif=exif)
    assert np.array_equal(decode_image(sideways, MAX_PIXELS), PICTURE)


@pytest.mark.parametrize(
    ("image", "shown"),
    [
        (Image.new("RGBA", (2, 2), (9, 9, 9, 0)), 255),
        (Image.new("LA", (2, 2), (0, 128)), 127),
        (Image.new("I;16", (2, 2), 100 * 257), 100),
    ],
)
def test_transparency_and_deep_grey_look_as_in_a_viewer(image, shown):
    assert decode_image(encode(image), MAX_PIXELS).getpixel((0, 0)) == (shown,) * 3


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"not an image", "not an image in a known format"),
        (encode(PICTURE)[:2000], "damaged"),
        (encode(PICTURE, "JPEG")[:-300], "damaged"),
        (encode(Image.new("1", (2000, 1000))), r"2000000 pixels.*1000000 \(--max-media-pixels\)"),
        (encode(Image.new("1", (65536, 1))), "65536x1 is over the limit of 65535 pixels a side"),
    ],
    ids=["text", "cut png", "cut jpeg", "too large", "too long"],
)
def test_a_bad_image_is_refused_with_the_cause(data, cause):
    with pytest.raises(InvalidRequest, match=cause):
        decode_image(data, MAX_PIXELS)


def sample(data, fps=1, max_frames=64):
    video = decode_video(data, FrameSampling(fps, max_frames), MAX_PIXELS, lambda: None)
    return video, list(video.frames)


@pytest.mark.parametrize(
    ("frames", "rate", "max_frames", "times", "shown"),
    [
        (12, 4, 64, [0, 1, 2], [0, 4, 8]),
        (13, 4, 64, [0, 1, 2, 3], [0, 4, 8, 12]),
        (1, 30, 64, [0], [0]),
        (2, Fraction(1, 2), 64, [0, 1, 2, 3], [0, 0, 1, 1]),
        (75, Fraction(30000, 1001), 64, [0, 1, 2], [0, 29, 59]),
        (10, 1, 4, [0, 3, 6, 9], [0, 3, 6, 9]),
    ],
)
@pytest.mark.parametrize("format", ["mp4", "matroska", "mpegts"])
def test_video_is_sampled_on_a_fixed_grid(frames, rate, max_frames, times, shown, format):
    scenes = [Image.new("RGB", (16, 16), (number, 0, 0)) for number in range(frames)]
    padding = {"muxrate": "200000"} if format == "mpegts" else {}  # Or it is too short to be told.
    video, sampled = sample(clip(scenes, rate, 1, format, **padding), max_frames=max_frames)
    assert video.times == times
    assert [frame.getpixel((0, 0))[0] for frame in sampled] == shown
    assert int(video.duration) == int(frames / rate)


def test_video_is_turned_upright():
    _, (frame,) = sample(clip([PICTURE.rotate(90, expand=True)], rotation=-90))
    assert np.array_equal(frame, PICTURE)


def test_a_bad_video_is_refused_with_the_cause(tmp_path):
    scenes = [picture(seed) for seed in range(4)]
    (tmp_path / "other.mp4").write_bytes(whole := clip(scenes))
    playlist = f"ffconcat version 1.0\nfile '{tmp_path}/other.mp4'\n".encode()
    for data in (b"not a video", whole[: len(whole) // 2], playlist):
        with pytest.raises(InvalidRequest, match="damaged"):
            sample(data)


@pytest.mark.parametrize("kind", MediaKind)
def test_pixels_are_derived_again_when_the_cache_has_none(tiny_vlm, kind):
    planner = Model(Checkpoint(tiny_vlm)).load_planner()
    data = encode(PICTURE) if kind is MediaKind.IMAGE else clip([picture(n) for n in range(20)])

    async def all_pixels(cache_bytes):
        library = MediaLibrary(planner, Settings(pixel_cache_bytes=cache_bytes))
        item = await library.add(MediaPart(kind, data), planner.default_options, b"")
        return np.stack([await library.pixels(item, index) for index in range(len(item.cuts))])

    cached = asyncio.run(all_pixels(2**20))
    assert len(cached) == {MediaKind.IMAGE: 13, MediaKind.VIDEO: 20}[kind]
    for cache_bytes in (1, 10_000):
        assert np.array_equal(asyncio.run(all_pixels(cache_bytes)), cached)
