"""Requests with new media, so that a cache helps only where a workload repeats."""

import base64
import io
from collections import deque
from collections.abc import Callable, Iterator

import av
import numpy as np
from PIL import Image

from tectum.bench.workloads import Message, prose, user

_WINDOW_SECONDS = 16
_SLIDE_SECONDS = 2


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
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=4, options={"qp": "0", "preset": "ultrafast"})
        stream.width, stream.height = scenes[0].size
        stream.pix_fmt = "yuv420p"
        for scene in scenes:
            for _ in range(4):
                container.mux(stream.encode(av.VideoFrame.from_image(scene)))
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
    scenes = deque((picture(640, 360) for _ in range(_WINDOW_SECONDS)), _WINDOW_SECONDS)
    while True:
        yield user(prose(words), clip(list(scenes)), "What happens?")
        scenes.extend(picture(640, 360) for _ in range(_SLIDE_SECONDS))


MEDIA_WORKLOADS: dict[str, Callable[[int], Iterator[Message]]] = {
    "photo": photo,
    "repeated-photo": repeated_photo,
    "sliding-video": sliding_video,
}
