"""Pictures and clips that the tests make for themselves."""

import base64
import io
from fractions import Fraction

import av
import numpy as np
from PIL import Image


def picture(seed, size=(96, 64)):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def encode(image, format="PNG", **options):
    if format == "HEIF":  # Tectum imports this library only when it meets such a file.
        import pillow_heif

        pillow_heif.register_heif_opener()
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def clip(scenes, rate=4, frames_per_scene=4, format="mp4", rotation=0, **container_options):
    """Lossless, so that equal scenes decode to equal pixels in any clip."""
    file = io.BytesIO()
    with av.open(file, "w", format=format, options=container_options) as container:
        stream = container.add_stream("libx264rgb", rate=Fraction(rate), options={"qp": "0"})
        stream.width, stream.height, stream.pix_fmt = *scenes[0].size, "rgb24"
        if rotation:
            stream.set_display_rotation(rotation)
        for scene in scenes:
            for _ in range(frames_per_scene):
                container.mux(stream.encode(av.VideoFrame.from_image(scene)))
        container.mux(stream.encode())
    return file.getvalue()


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def image_part(image):
    data = image if isinstance(image, bytes) else encode(image)
    return {"type": "image_url", "image_url": {"url": data_url(data)}}


def video_part(scenes):
    data = scenes if isinstance(scenes, bytes) else clip(scenes)
    return {"type": "video_url", "video_url": {"url": data_url(data, "video/mp4")}}


def user(*parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": "user", "content": content}
