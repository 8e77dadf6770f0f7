"""A fixed camera with a noisy sensor and a flickering lamp, past which a few things move."""

import io
import math
from dataclasses import dataclass

import av
import numpy as np
import skimage.data
from PIL import Image


@dataclass(frozen=True)
class Event:
    frames: range
    area: float  # The part of the picture that it covers.
    start: tuple[float, float]  # Its top left corner, as parts of the width and the height.
    end: tuple[float, float]
    colour: tuple[int, int, int]


# Together they last for a tenth of 300 frames.
EVENTS = (
    Event(range(40, 52), 0.08, (0.0, 0.4), (0.7, 0.4), (40, 60, 160)),
    Event(range(130, 138), 0.005, (0.94, 0.0), (0.9, 0.04), (60, 60, 60)),
    Event(range(220, 230), 0.02, (0.3, 0.8), (0.5, 0.7), (200, 190, 170)),
)


def scene(size=(640, 360), photo="coffee"):
    return np.asarray(Image.fromarray(getattr(skimage.data, photo)()).resize(size))


def with_event(picture, event, frame):
    height, width, _ = picture.shape
    along = event.frames.index(frame) / max(1, len(event.frames) - 1)
    left, top = (a + along * (b - a) for a, b in zip(event.start, event.end, strict=True))
    x, y = round(left * width), round(top * height)
    side = round(math.sqrt(event.area * width * height))
    shown = picture.copy()
    shown[y : y + side, x : x + side] = event.colour
    return shown


def exposures(count=300, events=EVENTS, background=None, noise=6.0, flicker=0.02, seed=0):
    """`noise` is in levels of 255, and `flicker` is a part of the brightness."""
    background = scene() if background is None else background
    random = np.random.default_rng(seed)
    for frame in range(count):
        picture = background
        for event in events:
            if frame in event.frames:
                picture = with_event(picture, event, frame)
        gain = np.float32(1 + random.uniform(-flicker, flicker))
        grain = noise * random.standard_normal(picture.shape, np.float32)
        yield (picture * gain + grain).clip(0, 255).astype(np.uint8)


def recording(frames=None, rate=10, crf=28):
    """Lossy H.264, with a keyframe every three seconds."""
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        options = {"crf": str(crf), "preset": "veryfast", "g": str(3 * rate)}
        stream = container.add_stream("libx264", rate=rate, options=options)
        for rgb in exposures() if frames is None else frames:
            if not stream.codec_context.is_open:
                stream.height, stream.width, _ = rgb.shape
            container.mux(stream.encode(av.VideoFrame.from_ndarray(rgb, format="rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def played(data):
    with av.open(io.BytesIO(data)) as container:
        return [frame.to_image() for frame in container.decode(video=0)]
