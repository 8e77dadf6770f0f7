"""What SOURCE names: a camera, an address or a file."""

import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

import av
from av.container import InputContainer

from tectum.runtime.errors import StartupError

# By default, FFmpeg reads for seconds to learn a stream's frame rate, which is not needed here.
_QUICK_START = {"analyzeduration": "1000000", "fpsprobesize": "0"}
# Over UDP, a lost packet smears the picture until the next keyframe, which would count as change.
_RTSP = _QUICK_START | {"rtsp_transport": "tcp"}
# A live playlist is joined at its newest segment.
_HTTP = _QUICK_START | {"live_start_index": "-1"}
_OPTIONS_BY_SCHEME = {"rtsp": _RTSP, "rtsps": _RTSP, "http": _HTTP, "https": _HTTP}


@dataclass(frozen=True)
class Source:
    name: str  # For messages. It has no password.
    address: str = field(repr=False)
    format: str | None = None
    options: dict[str, str] = field(default_factory=dict)
    is_file: bool = False

    def open(self, timeout: float) -> InputContainer:
        return av.open(
            self.address,
            format=self.format,
            container_options=self.options,
            timeout=timeout,
            metadata_errors="replace",
        )


def parse_source(given: str) -> Source:
    if match := re.fullmatch(r"([A-Za-z][\w+.-]*)://(.*)", given, re.S):
        return _remote(match[1].lower(), match[2])
    if given.isascii() and given.isdecimal():
        return _camera(int(given))
    path = Path(given).expanduser()
    try:
        is_device, is_file = path.is_char_device(), path.is_file()
    except OSError:
        is_device = is_file = False
    if is_device:
        return Source(given, str(path), "v4l2")
    if is_file:  # Without the prefix, FFmpeg takes a name with a colon for an address.
        return Source(given, f"file:{path}", is_file=True)
    # It may be an address that lacks its scheme.
    shown = "SOURCE" if re.search("[@=]", given) else repr(given)
    raise StartupError(
        f"{shown} is no file or camera that can be read, and no address such as rtsp://HOST/PATH"
    )


def _camera(index: int) -> Source:
    if sys.platform == "darwin":  # Its default rate, 29.97, is one that cameras refuse.
        return Source(f"camera {index}", f"{index}:none", "avfoundation", {"framerate": "30"})
    return Source(f"camera {index} (/dev/video{index})", f"/dev/video{index}", "v4l2")


def _remote(scheme: str, rest: str) -> Source:
    if scheme not in _OPTIONS_BY_SCHEME:
        raise StartupError(
            f"SOURCE begins with {scheme}://, but must be a camera, a file, or an address of "
            f"{', '.join(_OPTIONS_BY_SCHEME)}"
        )
    # Cameras take passwords in the path and the query too, so only the host is ever shown. With
    # an @ further on, even what looks like the host may be part of a password.
    match = re.fullmatch(r"(?:[^/?#]*@)?([\w.:\[\]-]+)(?:[/?#][^@]*)?", rest)
    name = f"{scheme}://{match[1]}" if match else f"the {scheme} address"
    return Source(name, f"{scheme}://{rest}", options=_OPTIONS_BY_SCHEME[scheme])
