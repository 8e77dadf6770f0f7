from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from tectum.gateway.media.items import FetchedMedia
from tectum.gateway.media.video.decoding import decode_frames, probe_video
from tectum.gateway.media.video.sampling import check_length, sample_frames, thin_evenly
from tectum.gateway.request import WHOLE_VIDEO
from tectum.runtime.arithmetic import ceil_div
from tectum.runtime.errors import InvalidRequest
from tests.support.media import clip, encode, picture
from tests.support.media_variants import (
    GIF_SCENES,
    LOSSLESS_VIDEOS,
    LOSSY_VIDEOS,
    SCENES,
    timed,
    video,
)


def sampled(data, max_frames=64, fps=1, max_seconds=3600, max_pixels=10**7):
    media = FetchedMedia(data, b"", processor_kwargs=None, cache_salt=b"", max_pixels=max_pixels)
    metadata = probe_video(media, fps, lambda _: None)
    check_length(metadata, WHOLE_VIDEO, max_seconds)
    chosen = thin_evenly(sample_frames(metadata, Fraction(fps)), max_frames)
    frames = list(decode_frames(media, metadata, chosen, lambda _: None))
    assert {frame.size for frame in frames} == {chosen.size}
    return chosen, np.stack(frames).astype(int)


@pytest.mark.parametrize("name", LOSSLESS_VIDEOS)
def test_a_lossless_variant_gives_the_clean_frames(name):
    assert np.array_equal(sampled(LOSSLESS_VIDEOS[name])[1], SCENES)


@pytest.mark.parametrize("name", LOSSY_VIDEOS)
def test_a_lossy_variant_gives_close_frames(name):
    frames = sampled(LOSSY_VIDEOS[name])[1]
    assert frames.shape == np.shape(SCENES)
    assert np.abs(frames - SCENES).mean(axis=(1, 2, 3)).max() < 5


def test_an_animated_gif_is_a_video():
    data = encode(GIF_SCENES[0], "GIF", save_all=True, append_images=GIF_SCENES[1:], duration=1000)
    assert np.array_equal(sampled(data)[1], [scene.convert("RGB") for scene in GIF_SCENES])


def test_a_transparent_video_is_shown_on_white():
    clear = Image.new("RGBA", (16, 16), (9, 9, 9, 0))
    assert (sampled(video([(clear, 0)], "mov", "png", pixel_format="rgba"))[1] == 255).all()


def test_hdr_is_mapped_to_an_ordinary_display():
    # In PQ, 58% of the signal is the white of a page, which would otherwise be shown as grey.
    page = Image.new("RGB", (64, 64), (148,) * 3)
    tags = {"color_trc": 16, "color_primaries": 9}
    assert (
        sampled(video([(page, 0)], codec="libx264", pixel_format="yuv420p10le", tags=tags))[1].min()
        > 200
    )


@pytest.mark.parametrize(
    ("frames", "rate", "max_frames", "shown"),
    [
        (12, 4, 64, [0, 4, 8]),
        (13, 4, 64, [0, 4, 8, 12]),
        (1, 30, 64, [0]),
        (2, Fraction(1, 2), 64, [0, 0, 1, 1]),
        (75, Fraction(30000, 1001), 64, [0, 29, 59]),
        (10, 1, 4, [0, 3, 6, 9]),
    ],
)
@pytest.mark.parametrize("format", ["mp4", "matroska", "mpegts"])
def test_video_is_sampled_on_a_fixed_grid(frames, rate, max_frames, shown, format):
    scenes = [Image.new("RGB", (16, 16), (number, 0, 0)) for number in range(frames)]
    padding = {"muxrate": "200000"} if format == "mpegts" else {}  # Or it is too short to be told.
    chosen, pixels = sampled(clip(scenes, rate, 1, format, **padding), max_frames)
    assert pixels[:, 0, 0, 0].tolist() == shown
    assert int(chosen.duration) == int(frames / rate)


@pytest.mark.parametrize("structure", ["open-gop=0", "open-gop=1"])
def test_skipping_to_keyframes_gives_the_frames_that_decoding_everything_gives(structure):
    panning = [(picture(0, (400, 64)).crop((i, 0, i + 96, 64)), 250 * i) for i in range(120)]
    data = video(panning, codec="libx264", g="7", bf="3", **{"x264-params": structure})
    every = sampled(data, -1, fps=4)[1]
    for factor in (5, 12, 40):
        assert np.array_equal(sampled(data, ceil_div(120, factor), fps=4)[1], every[::factor])


def test_a_recording_that_begins_between_keyframes_starts_at_the_first_whole_picture():
    whole = video(timed([picture(9), *SCENES]), "mpegts", g="4", sc_threshold="0")
    assert np.array_equal(sampled(whole[len(whole) // 10 // 188 * 188 :])[1], SCENES)


@pytest.mark.parametrize(
    "name", ["index at the start", "index at the end", "matroska", "avi", "mpegts", "webm"]
)
@pytest.mark.parametrize("kept", [0.3, 0.6, 0.85])
def test_a_video_that_is_cut_short_is_refused(name, kept):
    data = LOSSLESS_VIDEOS[name]
    with pytest.raises(InvalidRequest, match=r"cut short|damaged"):
        sampled(data[: int(len(data) * kept) | 1])


def test_a_container_cannot_name_another_file(tmp_path):
    (other := tmp_path / "other.ts").write_bytes(LOSSLESS_VIDEOS["mpegts"])
    playlists = [
        f"ffconcat version 1.0\nfile '{other}'\n",
        f"#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:4,\n{other.as_uri()}\n#EXT-X-ENDLIST\n",
        "not a video",
    ]
    for playlist in playlists:
        with pytest.raises(InvalidRequest, match="not a video in a known format"):
            sampled(playlist.encode())


@pytest.mark.parametrize(
    ("limit", "cause"),
    [
        ({"max_seconds": 3}, r"lasts 4 s, over the limit of 3 \(--max-video-seconds\)"),
        ({"max_pixels": 100}, r"6144 pixels, over the limit of 100 \(--max-media-pixels\)"),
    ],
)
def test_a_video_over_a_limit_is_refused(limit, cause):
    with pytest.raises(InvalidRequest, match=cause):
        sampled(LOSSLESS_VIDEOS["mov"], **limit)
