"""Videos in any codec and container, ways to damage them, and the frames read from them."""

import io
from dataclasses import dataclass
from fractions import Fraction

import av
import numpy as np

from tectum.gateway.media.items import FetchedMedia
from tectum.gateway.media.video.decoding import decode_frames, probe_video
from tectum.gateway.media.video.sampling import sample_frames
from tectum.runtime.video_frames import FrameConverter
from tests.support.media import picture
from tests.support.prompts import Prompts

MAX_PIXELS = 10**7


def panning(count=40, size=(64, 48), seed=0):
    """No two are alike, but each is best predicted from its neighbours."""
    width, height = size
    wide = np.asarray(picture(seed, (width + 2 * count, height)))
    grain = np.random.default_rng(seed).integers(0, 32, wide.shape)
    wide = (wide * 0.85 + grain).astype(np.uint8)
    return [wide[:, 2 * number : 2 * number + width].copy() for number in range(count)]


def recording(
    format, codec, frames=None, *, rate=10, first=0, pixel_format="yuv420p", muxing=None, **options
):
    """Frames at a steady rate, with a keyframe every ten unless `options` say otherwise."""
    frames = panning() if frames is None else frames
    options = {"g": "10"} | options
    if codec == "libx264":  # With mbtree, its output differs from run to run.
        options["x264-params"] = "mbtree=0:scenecut=0:b-adapt=0:" + options.pop("params", "")
    if codec == "libx265":
        options["x265-params"] = "log-level=none:scenecut=0:b-adapt=0:" + options.pop("params", "")
    file = io.BytesIO()
    with av.open(file, "w", format=format, options=muxing or {}) as container:
        stream = container.add_stream(codec, rate=rate, options=options)
        stream.height, stream.width, channels = frames[0].shape
        stream.pix_fmt = pixel_format
        stream.codec_context.thread_count = 1
        for number, pixels in enumerate(frames, first):
            if pixel_format == "pal8":  # Each frame has a palette of its own.
                palette = np.random.default_rng(number // 7).integers(0, 256, (256, 4), np.uint8)
                frame = av.VideoFrame.from_ndarray((pixels[..., 0].copy(), palette), "pal8")
            else:
                frame = av.VideoFrame.from_ndarray(pixels, "rgba" if channels == 4 else "rgb24")
            frame.pts = number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def remuxed(data, format, change):
    """`change` takes each packet with its number. It may alter it, or return False to drop it."""
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", format=format) as container:
        stream = container.add_stream_from_template(source.streams.video[0], opaque=True)
        for number, packet in enumerate(source.demux(video=0)):
            if packet.size and change(number, packet) is not False:
                packet.stream = stream
                container.mux(packet)
    return file.getvalue()


def packet_spans(data):
    """Where each video packet lies in the file, as a start and a size."""
    with av.open(io.BytesIO(data)) as container:
        return [(packet.pos, packet.size) for packet in container.demux(video=0) if packet.size]


def overwritten(data, numbers, byte=b"\xff"):
    """With those packets of an MP4 file destroyed."""
    spans, data = packet_spans(data), bytearray(data)
    for number in numbers:
        start, size = spans[number]
        data[start : start + size] = byte * size
    return bytes(data)


def plain_decode(data):
    """Every frame, by FFmpeg alone, from the start."""
    with av.open(io.BytesIO(data)) as container:
        stream = container.streams.video[0]
        converter = FrameConverter(stream.sample_aspect_ratio, MAX_PIXELS)
        return np.stack([converter.to_image(frame) for frame in container.decode(stream)])


def text_of(model, prompt):
    """What the model reads around a video's frames."""
    return Prompts(model).renderer.tokenizer.backend.decode(prompt.plan.token_ids.tolist())


@dataclass(frozen=True)
class Reading:
    frames: list
    unreadable: int


def read(data, fps=10, first_frame=0, require_memory=lambda _: None):
    """What the gateway takes from a file."""
    media = FetchedMedia(data, b"", processor_kwargs=None, cache_salt=b"", max_pixels=MAX_PIXELS)
    metadata = probe_video(media, fps, require_memory)
    clip = sample_frames(metadata, Fraction(fps))
    counts = []
    images = decode_frames(
        media,
        metadata,
        clip,
        require_memory,
        first_frame=first_frame,
        report_unreadable=counts.append,
    )
    return Reading([np.asarray(image) for image in images], *counts)
