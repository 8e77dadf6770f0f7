"""Made-up photos and videos that cost as much to decode as a camera's do."""

import base64
import io
import struct
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms

_FRAME_RATE = 30
_P3_COLORANTS = {
    b"rXYZ": (0.5151, 0.2412, -0.0011),
    b"gXYZ": (0.2920, 0.6922, 0.0419),
    b"bXYZ": (0.1571, 0.0666, 0.7841),
}


def photo(width: int, height: int) -> Image.Image:
    """Colour at a few scales, and a sensor's grain. As a JPEG it takes about 2.5 bits a pixel."""
    rng = np.random.default_rng(0)
    pixels = rng.normal(128, 3, (height, width, 1)).astype(np.float32).repeat(3, 2)
    for scale, contrast, channels in ((400, 0.5, 3), (50, 0.2, 3), (6, 0.15, 1)):
        coarse = rng.integers(256, size=(height // scale + 2, width // scale + 2, channels))
        layer = Image.fromarray(coarse.astype(np.uint8).repeat(3 // channels, 2))
        smooth = np.asarray(layer.resize((width, height), Image.Resampling.BICUBIC))
        pixels += contrast * (smooth.astype(np.float32) - 128)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def photo_part(width: int, height: int, **metadata: bytes) -> dict[str, Any]:
    file = io.BytesIO()
    photo(width, height).save(file, "JPEG", quality=92, **metadata)
    return _part("image_url", "image/jpeg", file.getvalue())


def upright_iphone_metadata() -> dict[str, bytes]:
    """For `photo_part`: the picture lies on its side, and its colours are in Display P3."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    for tag, xyz in _P3_COLORANTS.items():
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 2**16) for value in xyz))
    named = profile.replace("sRGB".encode("utf-16-be"), "P3  ".encode("utf-16-be"))
    return {"exif": exif.tobytes(), "icc_profile": bytes(named)}


def video_part(width: int, height: int, seconds: int) -> dict[str, Any]:
    """A pan across a photo, in H.264."""
    import av  # Only this needs it.

    frames = seconds * _FRAME_RATE
    scene, file = photo(width + frames, height), io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=_FRAME_RATE, options={"preset": "veryfast"})
        stream.width, stream.height, stream.pix_fmt = width, height, "yuv420p"
        for left in range(frames):
            frame = av.VideoFrame.from_image(scene.crop((left, 0, left + width, height)))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return _part("video_url", "video/mp4", file.getvalue())


def _part(kind: str, media_type: str, data: bytes) -> dict[str, Any]:
    url = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
    return {"type": kind, kind: {"url": url}}
