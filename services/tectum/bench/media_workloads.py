"""Requests with new media, so that a cache helps only where a workload repeats."""

import base64
import io
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import av
import numpy as np
from PIL import Image

from tectum.bench.camera import camera_frames
from tectum.bench.workloads import Message, prose, user

_WINDOW_SECONDS = 16
_SLIDE_SECONDS = 2
_RECORDING_SECONDS = 80
_FPS = 4
_LOSSLESS = {"qp": "0", "preset": "ultrafast"}
_LOSSY = {"crf": "26", "preset": "veryfast", "g": str(10 * _FPS)}


def picture(width: int, height: int) -> Image.Image:
    coarse = np.random.default_rng().integers(0, 256, (24, 32, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def media_part(kind: str, media_type: str, data: bytes) -> Message:
    url = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
    return {"type": kind, kind: {"url": url}}


def new_photo() -> Message:
    file = io.BytesIO()
    picture(2048, 1536).save(file, "JPEG", quality=90)
    return media_part("image_url", "image/jpeg", file.getvalue())


def clip(scenes: list[Image.Image]) -> Message:
    """One scene a second at 4 frames a second; lossless, so equal scenes decode equally."""
    return _h264((scene for scene in scenes for _ in range(_FPS)), _LOSSLESS)


def _h264(frames: Iterable[Image.Image], options: dict[str, str]) -> Message:
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=_FPS, options=options)
        stream.pix_fmt = "yuv420p"
        for number, frame in enumerate(frames):
            if number == 0:
                stream.width, stream.height = frame.size
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())
    return media_part("video_url", "video/mp4", file.getvalue())


def photo(words: int) -> Iterator[Message]:
    while True:
        yield user(prose(words), new_photo(), "Describe it.")


def repeated_photo(words: int) -> Iterator[Message]:
    """The photo follows new text each time, so an encoder cache helps and a prefix cache cannot."""
    image = new_photo()
    while True:
        yield user(prose(words), image, "Describe it.")


def sliding_video(words: int) -> Iterator[Message]:
    """The best case: the clips share frames only because they are lossless."""
    scenes = deque((picture(640, 360) for _ in range(_WINDOW_SECONDS)), _WINDOW_SECONDS)
    while True:
        yield user(prose(words), clip(list(scenes)), "What happens?")
        scenes.extend(picture(640, 360) for _ in range(_SLIDE_SECONDS))


def reencoded_video(words: int) -> Iterator[Message]:
    """Each clip is compressed on its own, so a moment has other pixels in each."""
    camera = camera_frames(picture(640, 360), still=0, moving=1)
    frames = deque(islice(camera, _WINDOW_SECONDS * _FPS), _WINDOW_SECONDS * _FPS)
    while True:
        yield user(prose(words), _h264(frames, _LOSSY), "What happens?")
        frames.extend(islice(camera, _SLIDE_SECONDS * _FPS))


def video_ranges(words: int) -> Iterator[Message]:
    """Each request has the whole of a lossy recording, and chooses a part of it."""
    camera = camera_frames(picture(640, 360), still=0, moving=1)
    while True:
        recording = _h264(islice(camera, _RECORDING_SECONDS * _FPS), _LOSSY)
        for start in range(0, _RECORDING_SECONDS - _WINDOW_SECONDS + 1, _SLIDE_SECONDS):
            part = recording | {"start": start, "end": start + _WINDOW_SECONDS}
            yield user(prose(words), part, "What happens?")


MEDIA_WORKLOADS: dict[str, Callable[[int], Iterator[Message]]] = {
    "photo": photo,
    "repeated-photo": repeated_photo,
    "sliding-video": sliding_video,
    "reencoded-video": reencoded_video,
    "video-ranges": video_ranges,
}
