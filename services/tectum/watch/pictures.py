"""A decoded frame as the JPEG that is sent: upright, with square pixels, and not too large."""

import io
from fractions import Fraction

import av
from PIL import Image

_QUALITY = 85


def as_jpeg(frame: av.VideoFrame, pixel_aspect: Fraction | None, max_side: int) -> bytes:
    width = frame.width * float(pixel_aspect or 1)
    scale = min(1, max_side / max(width, frame.height))
    image: Image.Image = frame.to_image(
        width=max(1, round(width * scale)),
        height=max(1, round(frame.height * scale)),
        interpolation="AREA",
    )
    file = io.BytesIO()
    image.rotate(frame.rotation, expand=True).save(file, "JPEG", quality=_QUALITY)
    return file.getvalue()
