"""Opening a video file without letting it reach any other file, and noticing if it is cut short."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import av
from av.container import InputContainer
from av.stream import Disposition

from tectum.runtime.arithmetic import ceil_div
from tectum.runtime.errors import InvalidRequest

# Playlists and other formats that name further files are left out, and no protocol is allowed.
_FFMPEG_OPTIONS = {
    "format_whitelist": "mov,mp4,matroska,webm,avi,mpegts,gif",
    "protocol_whitelist": "none",
}
_MATROSKA_SEGMENT = bytes.fromhex("18538067")
_AVI_UNKNOWN_SIZE = 0xFFFFFFFF
_TS_SYNC_BYTE = b"\x47"
_TS_PACKET_BYTES = 188


@contextmanager
def open_video(data: bytes, max_pixels: int) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """The file and its main video stream. FFmpeg's errors in the block become refusals."""
    # FFmpeg decodes frames while it opens a file, before their size can be checked here. Its own
    # limit is kept high, so that most files over ours are refused with the flag's name.
    options = _FFMPEG_OPTIONS | {"max_pixels": str(max(max_pixels, 2**28))}
    try:
        file = _MemoryFile(data)
        with av.open(file, "r", options=options, metadata_errors="ignore") as container:
            streams = [  # An attached picture is cover art.
                s for s in container.streams.video if Disposition.attached_pic not in s.disposition
            ]
            if not streams:
                raise InvalidRequest("the file has no video stream")
            stream = max(streams, key=lambda s: Disposition.default in s.disposition)
            if stream.codec_context is None:
                raise InvalidRequest("the video's codec is not supported")
            yield container, stream
    except MemoryError:  # FFmpeg's own is an FFmpegError too.
        raise
    except (av.FFmpegError, OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, av.FFmpegError) else error
        raise InvalidRequest(
            "the file is damaged, or not a video in a known format (MP4, MOV, WebM, MKV, AVI, "
            f"MPEG-TS, GIF): {reason}"
        ) from None


class _MemoryFile(io.BytesIO):
    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        # A damaged file can ask for any offset. FFmpeg expects a failure, not an exception.
        try:
            return super().seek(offset, whence)
        except (OverflowError, ValueError):
            return -1


def check_not_truncated(data: bytes, container: InputContainer, stream: av.VideoStream) -> None:
    """Demuxers stop quietly where a file ends, and the model would describe half a video."""
    declared = 0
    match container.format.name.partition(",")[0]:
        case "mov":
            declared = max((entry.pos + entry.size for entry in stream.index_entries), default=0)
        case "matroska":
            declared = _matroska_size(data)
        case "avi":
            declared = _avi_size(data)
        case "mpegts":
            declared = _mpegts_size(data)
    if declared > len(data):
        raise InvalidRequest(
            f"the video is cut short: it has {len(data)} of at least {declared} bytes"
        )


def _avi_size(data: bytes) -> int:
    """The size in the header, or 0 from a recorder that could not seek back to write it."""
    size = int.from_bytes(data[4:8], "little")
    return 0 if size == _AVI_UNKNOWN_SIZE else size


def _mpegts_size(data: bytes) -> int:
    """Where the last packet ends, or 0 for a variant whose packets have another length."""
    first_bytes_of_packets = data[: 3 * _TS_PACKET_BYTES : _TS_PACKET_BYTES]
    if first_bytes_of_packets != 3 * _TS_SYNC_BYTE:
        return 0
    return ceil_div(len(data), _TS_PACKET_BYTES) * _TS_PACKET_BYTES


def _matroska_size(data: bytes) -> int:
    """Where the segment ends, or 0 for a live recording, which does not say."""
    start = data.find(_MATROSKA_SEGMENT, 0, 1024) + len(_MATROSKA_SEGMENT)
    if start < len(_MATROSKA_SEGMENT) or start >= len(data):
        return 0
    # The size is an EBML number. Its leading zeros give its length, and all ones mean unknown.
    length = 9 - data[start].bit_length()
    unknown = 2 ** (7 * length) - 1
    size = int.from_bytes(data[start : start + length]) & unknown
    return 0 if size == unknown else start + length + size
