"""One picture and one clip, in the many forms that cameras and programs write."""

import io
import struct
from fractions import Fraction

import av
import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms

from tests.support.media import clip, encode, picture

pillow_heif.register_heif_opener()

CLEAN = picture(0)
GREY = CLEAN.convert("L")
FEW_COLOURS = CLEAN.quantize(16)
SCENES = [picture(seed) for seed in range(4)]  # A second each.
_STORED_FOR_ORIENTATION = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_90",
    7: "TRANSVERSE",
    8: "ROTATE_270",
}
_CORNER = (0, 0, 30, 20)


def _oriented(orientation, format, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = CLEAN.transpose(Image.Transpose[_STORED_FOR_ORIENTATION[orientation]])
    return encode(stored, format, exif=exif.tobytes(), **options)


def _with_corner(image, value):
    image = image.copy()
    image.paste(value, _CORNER)
    return image


def _deep(dtype, white):
    return Image.fromarray((np.asarray(GREY) * (white / 255)).round(6).astype(dtype))


def _deep_with_clear_corner():
    values = np.asarray(GREY).astype(np.uint16) * 257
    values[:20, :30] = 1
    return encode(Image.fromarray(values), transparency=1)


_WHITE_CORNER, _GREY_CORNER = _with_corner(CLEAN, "white"), _with_corner(GREY, 255)
_CLEAR_RGBA = _with_corner(CLEAN.convert("RGBA"), (9, 9, 9, 0))
_PALETTE = _with_corner(FEW_COLOURS, 0)
_PALETTE_SHOWN = Image.composite(
    Image.new("RGB", CLEAN.size, "white"),
    _PALETTE.convert("RGB"),
    Image.fromarray(np.asarray(_PALETTE) == 0),
)
_SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()

# Each file, and the picture that it shows.
LOSSLESS_IMAGES = {
    "bmp": (encode(CLEAN, "BMP"), CLEAN),
    "tiff": (encode(CLEAN, "TIFF", compression="tiff_lzw"), CLEAN),
    "webp": (encode(CLEAN, "WEBP", lossless=True), CLEAN),
    "heic": (encode(CLEAN, "HEIF", quality=-1, chroma=444, matrix_coefficients=0), CLEAN),
    "gif": (encode(FEW_COLOURS, "GIF"), FEW_COLOURS),
    "animated png": (encode(CLEAN, save_all=True, append_images=[SCENES[1]]), CLEAN),
    **{f"orientation {n}": (_oriented(n, "PNG"), CLEAN) for n in _STORED_FOR_ORIENTATION},
    "turned tiff": (_oriented(6, "TIFF"), CLEAN),
    "turned webp": (_oriented(8, "WEBP", lossless=True), CLEAN),
    "srgb profile": (encode(CLEAN, icc_profile=_SRGB), CLEAN),
    "cmyk": (encode(CLEAN.convert("CMYK"), "TIFF"), CLEAN),
    "16-bit grey": (encode(_deep("<u2", 65535)), GREY),
    "16-bit big-endian grey": (encode(_deep(">u2", 65535), "TIFF"), GREY),
    "32-bit grey": (encode(_deep("<i4", 65535), "TIFF"), GREY),
    "float grey": (encode(_deep("<f4", 1), "TIFF"), GREY),
    "alpha": (encode(_CLEAR_RGBA), _WHITE_CORNER),
    "alpha webp": (encode(_CLEAR_RGBA, "WEBP", lossless=True), _WHITE_CORNER),
    "alpha tiff": (encode(_CLEAR_RGBA, "TIFF"), _WHITE_CORNER),
    "grey alpha": (encode(_with_corner(GREY.convert("LA"), (9, 0))), _GREY_CORNER),
    "clear colour": (encode(_with_corner(CLEAN, (1, 2, 3)), transparency=(1, 2, 3)), _WHITE_CORNER),
    "clear 16-bit grey": (_deep_with_clear_corner(), _GREY_CORNER),
    "clear palette entry": (encode(_PALETTE, transparency=0), _PALETTE_SHOWN),
    "clear gif": (encode(_PALETTE, "GIF", transparency=0), _PALETTE_SHOWN),
    "one pixel": (encode(picture(0, (1, 1)), "BMP"), picture(0, (1, 1))),
    "very thin": (encode(picture(0, (1, 4000)), "BMP"), picture(0, (1, 4000))),
}
FINE = {"quality": 95, "chroma": 444}
LOSSY_IMAGES = {
    **{format: encode(CLEAN, format, **FINE) for format in ("JPEG", "WEBP", "HEIF", "AVIF")},
    **{f"turned {f}": _oriented(6, f, **FINE) for f in ("JPEG", "HEIF", "AVIF")},
    "progressive": encode(CLEAN, "JPEG", quality=95, progressive=True),
    "cmyk": encode(CLEAN.convert("CMYK"), "JPEG", quality=95),
    "stereo": encode(CLEAN, "MPO", quality=95, save_all=True, append_images=[SCENES[1]]),
}


class _Pipe(io.RawIOBase):
    """A recorder that writes to one cannot go back to fill in a length or an index."""

    data = b""

    def writable(self):
        return True

    def write(self, data):
        self.data += data
        return len(data)


def video(
    frames,
    format="mp4",
    codec="libx264rgb",
    *,
    live=False,
    muxing=None,
    prepare=None,
    tags=None,
    **options,
):
    """`frames` are pictures with their times in milliseconds. Lossless, by default."""
    file = _Pipe() if live else io.BytesIO()
    pixel_format = options.pop("pixel_format", "rgb24" if codec == "libx264rgb" else "yuv420p")
    with av.open(file, "w", format=format, options=muxing or {}) as container:
        stream = container.add_stream(
            codec, rate=4, options={"qp": "0"} | options if codec == "libx264rgb" else options
        )
        stream.width, stream.height, stream.pix_fmt = *frames[0][0].size, pixel_format
        stream.codec_context.time_base = Fraction(1, 4 if format == "avi" else 1000)
        for name, value in (tags or {}).items():
            setattr(stream.codec_context, name, value)
        if prepare:
            prepare(stream)
        for image, milliseconds in frames:
            frame = av.VideoFrame.from_ndarray(
                np.asarray(image), "rgba" if image.mode == "RGBA" else "rgb24"
            )
            if tags and "colorspace" in tags:
                frame = frame.reformat(
                    format=pixel_format,
                    dst_colorspace="ITU709",
                    dst_color_range=tags["color_range"],
                )
            frame.pts, frame.time_base = milliseconds, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.data if live else file.getvalue()


def timed(scenes, first=0):
    return [(scene, first + 1000 * i + 250 * j) for i, scene in enumerate(scenes) for j in range(4)]


def _displayed(transpose, degrees, mirror=False):
    stored = [scene.transpose(Image.Transpose[transpose]) for scene in SCENES]
    return video(
        timed(stored), prepare=lambda stream: stream.set_display_rotation(degrees, hflip=mirror)
    )


def _trimmed():
    """Six scenes, of which an edit list shows the middle four."""
    data = bytearray(video(timed([picture(8), *SCENES, picture(9)])))
    edit, scale = data.index(b"elst") + 12, int.from_bytes(data[data.index(b"mdhd") + 16 :][:4])
    data[edit : edit + 8] = struct.pack(">II", 4000, scale)
    return bytes(data)


_UNEVEN = [
    (SCENES[0], 0),
    (picture(7), 30),
    (SCENES[1], 990),
    (SCENES[2], 1100),
    (picture(8), 2010),
    (SCENES[3], 2950),
    (picture(9), 3750),
]
GIF_SCENES = [scene.quantize(16) for scene in SCENES]

# Each shows SCENES at 0, 1, 2 and 3 s.
LOSSLESS_VIDEOS = {
    "index at the start": video(
        timed(SCENES), muxing={"movflags": "frag_keyframe+empty_moov"}, live=True, g="4"
    ),
    "index at the end": clip(SCENES),
    **{format: video(timed(SCENES), format) for format in ("mov", "matroska", "avi", "mpegts")},
    "webm": video(timed(SCENES), "webm", "libvpx-vp9", pixel_format="gbrp", lossless="1"),
    "no length": video(timed(SCENES), "matroska", live=True, muxing={"live": "1"}),
    "many keyframes": video(timed(SCENES), g="3"),
    "late start": video(timed(SCENES, first=7300), "matroska"),
    "late start in mp4": video(timed(SCENES, first=7300)),
    "variable rate": video(_UNEVEN, "matroska"),
    "edit list": _trimmed(),
    "turned right": _displayed("ROTATE_90", -90),
    "turned left": _displayed("ROTATE_270", 90),
    "upside down": _displayed("ROTATE_180", 180),
    "mirrored": _displayed("FLIP_LEFT_RIGHT", 0, mirror=True),
}
_LOW_LOSS = {"crf": "8"}
_NARROW = [scene.resize((48, 64)) for scene in SCENES]
LOSSY_VIDEOS = {
    "h264 with b-frames": video(timed(SCENES), codec="libx264", g="6", bf="2", **_LOW_LOSS),
    "h264 in avi": video(timed(SCENES), "avi", "libx264", g="6", bf="2", **_LOW_LOSS),
    "h264 in mpeg-ts": video(timed(SCENES), "mpegts", "libx264", g="6", bf="2", **_LOW_LOSS),
    "hevc": video(
        timed(SCENES), "mov", "libx265", g="6", **_LOW_LOSS, **{"x265-params": "log-level=none"}
    ),
    "vp8": video(timed(SCENES), "webm", "libvpx", live=True, b="2M", qmax="6"),
    "motion jpeg": video(timed(SCENES), "avi", "mjpeg", pixel_format="yuvj420p", qmax="2"),
    "bt.709": video(
        timed(SCENES), codec="libx264", tags={"colorspace": 1, "color_range": 1}, **_LOW_LOSS
    ),
    "full range": video(
        timed(SCENES), codec="libx264", tags={"colorspace": 1, "color_range": 2}, **_LOW_LOSS
    ),
    "wide pixels": video(timed(_NARROW), tags={"sample_aspect_ratio": Fraction(2)}),
}
