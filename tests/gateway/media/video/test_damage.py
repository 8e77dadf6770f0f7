"""A video with a little damage is shown as a player shows it, and the damage is counted."""

import numpy as np
import pytest

from tectum.gateway.media.video.memory import memory_to_decode
from tectum.runtime.errors import InvalidRequest
from tests.support.video_files import (
    overwritten,
    packet_spans,
    panning,
    plain_decode,
    read,
    recording,
    remuxed,
)

NOISE = [np.random.default_rng(seed).integers(0, 256, (64, 64, 3), np.uint8) for seed in range(40)]
MP4 = recording("mp4", "libx264", NOISE, bf="0")
TS = recording("mpegts", "libx264", NOISE, bf="0")


def without(data, start, end):
    return data[:start] + data[end:]


def numbers(frames, sound):
    """Which frame of the sound file each is, or None."""
    number_of = {frame.tobytes(): number for number, frame in enumerate(plain_decode(sound))}
    return [number_of.get(frame.tobytes()) for frame in frames]


def test_the_frame_before_a_destroyed_one_stays_on_screen():
    reading = read(overwritten(MP4, [12]))
    shown = numbers(reading.frames, MP4)
    assert shown[:13] == [*range(12), 11]
    assert shown[20:] == [*range(20, 40)]
    assert reading.unreadable == 1


def test_a_lost_transport_packet_spoils_no_more_than_the_frames_that_depend_on_it():
    lost = packet_spans(TS)[12][0] + 188
    reading = read(without(TS, lost, lost + 188), fps=2)
    shown = numbers(reading.frames, TS)
    assert shown[:3] + shown[4:] == [0, 5, 10, 20, 25, 30, 35]
    assert reading.unreadable == 1


def test_a_transport_stream_that_lost_part_of_a_packet_is_not_taken_for_cut_short():
    lost = packet_spans(TS)[12][0] + 300
    reading = read(without(TS, lost, lost + 50))
    assert numbers(reading.frames, TS)[20:] == [*range(20, 40)]
    assert reading.unreadable == 1


def test_a_destroyed_keyframe_is_not_skipped_to():
    damaged = overwritten(MP4, [20])
    sparse = read(damaged, fps=0.4)
    assert np.array_equal(sparse.frames, read(damaged).frames[::25])
    assert sparse.unreadable >= 1


@pytest.mark.parametrize(
    ("format", "muxing"),
    [("mpegts", {}), ("matroska", {"cluster_time_limit": "100"}), ("flv", {})],
)
def test_frames_that_the_container_lost_are_counted(format, muxing):
    sound = recording(format, "libx264", NOISE, muxing=muxing, g="1")
    spans = packet_spans(sound)
    start, end = spans[14][0] - 15, spans[18][0] - 30
    reading = read(sound[:start] + bytes(end - start) + sound[end:])
    shown = numbers(reading.frames, sound)
    assert shown[:13] + shown[20:] == [*range(13), *range(20, 40)]
    assert reading.unreadable == sum(number != at for at, number in enumerate(shown)) >= 4


def test_frames_that_a_decoder_leaves_out_in_silence_are_counted():
    sound = recording("mp4", "libx265", panning(30, (64, 64)), preset="ultrafast", bf="0")
    reading = read(remuxed(sound, "mp4", lambda number, _: number != 14))
    assert numbers(reading.frames, sound) == [*range(14), *[13] * 6, *range(20, 30)]
    assert reading.unreadable == 5


@pytest.mark.parametrize("format", ["mp4", "matroska", "mpegts", "flv", "avi"])
def test_a_pause_is_not_damage(format):
    def pause(number, packet):
        if number >= 15:
            delay = int(3 / packet.time_base)
            packet.pts, packet.dts = packet.pts + delay, packet.dts + delay

    sound = recording("mp4" if format != "avi" else "avi", "libx264", bf="0")
    reading = read(remuxed(sound, format, pause), fps=1)
    assert numbers(reading.frames, sound) == [0, 10, 14, 14, 14, 20, 30]
    assert reading.unreadable == 0


def test_a_time_lapse_keeps_its_times():
    sound = recording("mp4", "libx264", panning(4), bf="0")

    def slow_down(number, packet):
        packet.pts = packet.dts = int(30 * number / packet.time_base)

    assert numbers(read(remuxed(sound, "mpegts", slow_down), 1 / 30).frames, sound) == [0, 1, 2, 3]


@pytest.mark.parametrize("fps", [10, 1])
def test_a_video_is_refused_if_over_half_of_it_is_unreadable(fps):
    with pytest.raises(InvalidRequest, match=r"21 of its 40 frames cannot be read.*limit is half"):
        read(overwritten(MP4, range(19, 40)), fps)
    assert read(overwritten(MP4, range(20, 40)), fps).unreadable == 20


def test_a_video_is_not_refused_because_the_part_that_was_sampled_is_its_worst():
    reading = read(overwritten(MP4, range(1, 10)), fps=0.1)
    assert numbers(reading.frames, MP4) == [0]
    assert reading.unreadable == 9


def test_frames_before_the_first_keyframe_are_counted_but_not_held_against_the_video():
    sound = recording("mpegts", "libx264", NOISE, g="30", bf="0")
    spans = packet_spans(sound)
    reading = read(without(sound, spans[0][0], spans[5][0]))
    assert numbers(reading.frames, sound) == [*range(30, 40)]
    assert reading.unreadable == 25


@pytest.mark.parametrize(
    ("format", "codec", "second"),
    [
        pytest.param("mpegts", "libx264", {}, id="the same clock"),
        pytest.param("mpegts", "libx264", {"first": 20}, id="a clock that runs on"),
        pytest.param("mpegts", "libx264", {"first": 50000}, id="a much later clock"),
        pytest.param("mpegts", "mpeg2video", {}, id="mpeg-2"),
        pytest.param("vob", "mpeg2video", {}, id="program streams"),
        pytest.param("h264", "libx264", {}, id="raw"),
        pytest.param("matroska", "libx264", {}, id="matroska"),
    ],
)
def test_joined_recordings_play_one_after_the_other(format, codec, second):
    parts = [
        recording(format, codec, panning(20), bf="2"),
        recording(format, codec, panning(20, seed=1), bf="2", **second),
    ]
    expected = np.concatenate([plain_decode(part) for part in parts])
    for stride in (1, 5, 25):
        reading = read(b"".join(parts), 10 / stride)
        assert np.array_equal(reading.frames, expected[::stride])
        assert reading.unreadable == 0


def test_a_join_at_which_the_video_changes_its_id_costs_one_frame():
    first = recording("mpegts", "libx264", NOISE[20:], bf="0")
    second = recording("mpegts", "libx264", NOISE[:20], bf="0", muxing={"mpegts_start_pid": "300"})
    reading = read(first + second)
    assert np.array_equal(reading.frames, [*plain_decode(first)[:19], *plain_decode(second)])
    assert reading.unreadable == 1


def test_the_part_of_a_file_that_a_demuxer_never_reaches_is_counted():
    first, second = (recording("flv", "libx264", NOISE[:count], g="1") for count in (20, 10))
    reading = read(first + second)
    assert len(reading.frames) + reading.unreadable == pytest.approx(30, abs=1)


@pytest.mark.parametrize(
    ("format", "codec"), [("ivf", "libvpx"), ("asf", "wmv2"), ("ogg", "libvpx")]
)
def test_a_file_of_which_most_is_overwritten_is_refused(format, codec):
    sound = recording(format, codec, NOISE, muxing={"page_duration": "100000"})
    start, end = len(sound) // 5, len(sound) * 9 // 10
    with pytest.raises(InvalidRequest, match=r"damaged|cut short"):
        read(sound[:start] + b"\xff" * (end - start) + sound[end:])


def test_damaged_av1_is_not_taken_for_a_lack_of_memory():
    sound = recording("mp4", "libsvtav1", NOISE)
    data = bytearray(sound)
    for start, size in packet_spans(sound)[11:19]:
        data[start + size // 2 : start + size] = bytes(size - size // 2)
    reading = read(bytes(data))
    assert numbers(reading.frames, sound)[20:] == [*range(20, 40)]
    assert 0 < reading.unreadable <= 10


def test_larger_frames_later_in_a_file_ask_for_their_memory():
    data = b"".join(recording("mpegts", "libx264", panning(10, (n, n))) for n in (32, 96))
    asked = []
    assert [len(frame) for frame in read(data, 1, require_memory=asked.append).frames] == [32, 96]
    assert max(asked) == memory_to_decode((96, 96), len(data))
