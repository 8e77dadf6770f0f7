"""Names a file's format from its bytes, so that a refusal can say what was sent."""

import re

import puremagic

# The library also knows hundreds of rare formats by so few bytes that it sees them in noise, so
# only these are named. Of two matches that are equally sure, the earlier one here is taken.
_NAME_BY_EXTENSION = {
    ".jpeg": "JPEG",
    ".jfif": "JPEG",
    ".png": "PNG",
    ".gif": "GIF",
    ".bmp": "BMP",
    ".tiff": "TIFF",
    ".avif": "AVIF",
    ".heic": "HEIC",
    ".heif": "HEIC",
    ".jp2": "JPEG 2000",
    ".jxl": "JPEG XL",
    ".jxr": "JPEG XR",
    ".ppm": "PPM",
    ".pgm": "PPM",
    ".pbm": "PPM",
    ".svg": "SVG",
    ".psd": "Photoshop",
    ".xcf": "GIMP",
    ".exr": "OpenEXR",
    ".hdr": "Radiance HDR",
    ".dcm": "DICOM",
    ".fits": "FITS",
    ".tga": "Targa",
    ".ico": "Windows icon",
    ".icns": "Apple icon",
    ".pcx": "PCX",
    ".qoi": "QOI",
    ".dds": "DDS",
    ".djvu": "DjVu",
    ".pdf": "PDF",
    ".eps": "PostScript",
    ".ps": "PostScript",
    ".m4a": "M4A audio",
    ".mov": "QuickTime",
    ".mp4": "MP4",
    ".webm": "WebM",
    ".mkv": "Matroska",
    ".avi": "AVI",
    ".webp": "WebP",
    ".flv": "Flash Video",
    ".wmv": "Windows Media",
    ".mpg": "MPEG",
    ".ogg": "Ogg",
    ".wav": "WAV audio",
    ".mp3": "MP3 audio",
    ".flac": "FLAC audio",
    ".zip": "ZIP",
    ".gz": "gzip",
    ".html": "HTML",
    ".xml": "XML",
    ".json": "JSON",
}
VIDEO_FORMATS = frozenset(
    {"QuickTime", "MP4", "WebM", "Matroska", "AVI", "Flash Video", "Windows Media", "MPEG", "Ogg"}
)
_LEAST_SIGNATURE_BYTES = 2
_PDF_START = re.compile(rb"(\xef\xbb\xbf)?[\t-\r -~]{0,1024}?%PDF-")


def format_name(data: bytes) -> str | None:
    """Such as "PDF" or "JPEG XL". Only the signature is read, so the file may yet be damaged."""
    try:
        matches = puremagic.magic_string(data)
    except (puremagic.PureError, ValueError):  # The second is for an empty file.
        return None
    confidence: dict[str, float] = {}
    for match in matches:
        if len(match.byte_match) >= _LEAST_SIGNATURE_BYTES:
            confidence.setdefault(match.extension, match.confidence)  # The surest comes first.
    known = [extension for extension in _NAME_BY_EXTENSION if extension in confidence]
    return _NAME_BY_EXTENSION[max(known, key=confidence.__getitem__)] if known else None


def is_pdf(data: bytes) -> bool:
    """As in viewers, some text may come first. A picture that only quotes the signature is none."""
    return bool(_PDF_START.match(data))
