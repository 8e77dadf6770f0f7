"""However a file states its colours, they are shown in sRGB."""

import io
import struct

import numpy as np
import pytest
from PIL import ExifTags, Image

from tectum.runtime import images
from tectum.runtime.colour import ColourConverter, ColourSpace
from tectum.runtime.images import as_displayed
from tests.gateway.media.image_files import (
    SRGB_PROFILE,
    linear_profile,
    png_chunk,
    profile_chunk,
    shown,
    with_chunks,
)
from tests.support.media import encode, picture

Tag = ExifTags.Base
GREY, LINEAR_GREY = (128, 128, 128), (188, 188, 188)
ORANGE = (200, 100, 50)
P3_ORANGE, ADOBE_ORANGE, BT2020_ORANGE = (215, 93, 31), (227, 100, 42), (241, 76, 29)
SRGB_XY = (0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
P3_XY = (0.3127, 0.329, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06)
HDR_WHITE = (225, 225, 225)  # 203 nits, which the tone map takes to three quarters of the light.


def flat(colour, format="PNG", **options):
    return encode(Image.new("RGB", (16, 16), colour), format, **options)


def png(colour, *chunks):
    return with_chunks(flat(colour), *chunks)


def gamma(value):
    return png_chunk(b"gAMA", struct.pack(">I", round(100_000 * value)))


def chromaticities(xy):
    return png_chunk(b"cHRM", struct.pack(">8I", *(round(100_000 * value) for value in xy)))


def cicp(primaries, transfer, full_range=1):
    return png_chunk(b"cICP", bytes([primaries, transfer, 0, full_range]))


def with_nclx(colour, format, primaries, transfer):
    data = flat(colour, format, quality=100, chroma=444, subsampling="4:4:4")
    at = data.index(b"colrnclx") + 8
    return data[:at] + struct.pack(">HH", primaries, transfer) + data[at + 4 :]


def camera_jpeg(colour_space, index):
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {Tag.ColorSpace: colour_space, ExifTags.IFD.Interop: {1: index}}
    return flat(ORANGE, "JPEG", quality=100, exif=exif.tobytes())


def bmp_v5(colour, kind, xy=(0,) * 8, gamma=0.0, profile=b""):
    data = flat(colour, "BMP")
    xyz = [round(v * 2**30) for x, y in np.reshape(xy, (4, 2))[1:] for v in (x, y, 1 - x - y)]
    fields = struct.pack("<16x4s9i3I", kind, *xyz, *[round(gamma * 2**16)] * 3)
    fields += struct.pack("<4xII4x", len(data) + 84 - 14, len(profile))
    return data[:10] + struct.pack("<II", 138, 124) + data[18:54] + fields + data[54:] + profile


def jp2_with_profile(colour, profile):
    data = flat(colour, "JPEG2000")
    header, at = data.index(b"jp2h") - 4, data.index(b"colr") - 4
    box = struct.pack(">I4s3B", 11 + len(profile), b"colr", 2, 0, 0) + profile
    size = int.from_bytes(data[header : header + 4]) + len(box) - 15
    return data[:header] + size.to_bytes(4) + data[header + 4 : at] + box + data[at + 15 :]


def pq_profile():
    profile = bytearray(SRGB_PROFILE)
    entry = profile.index(b"cprt")
    offset = int.from_bytes(profile[entry + 4 : entry + 8])
    profile[entry : entry + 4] = b"cicp"
    profile[offset : offset + 12] = b"cicp" + bytes([0, 0, 0, 0, 9, 16, 0, 1])
    return bytes(profile)


SRGB_CHUNK = png_chunk(b"sRGB", b"\0")
STATED = {
    "png gamma": (png(GREY, gamma(1)), LINEAR_GREY),
    "png gamma of an old mac": (png(GREY, gamma(1 / 1.8)), (146, 146, 146)),
    "grey png gamma": (with_chunks(encode(Image.new("L", (4, 4), 128)), gamma(1)), LINEAR_GREY),
    "16-bit grey png gamma": (
        with_chunks(encode(Image.new("I;16", (4, 4), 128 * 257)), gamma(1)),
        LINEAR_GREY,
    ),
    "palette png gamma": (
        with_chunks(encode(Image.new("RGB", (4, 4), GREY).quantize()), gamma(1)),
        LINEAR_GREY,
    ),
    "clear png gamma": (with_chunks(encode(Image.new("RGBA", (4, 4))), gamma(1)), (255, 255, 255)),
    "png chromaticities": (png(ORANGE, chromaticities(P3_XY)), P3_ORANGE),
    "another white is white": (png(GREY, chromaticities((0.3457, 0.3585, *P3_XY[2:]))), GREY),
    "png display p3": (png(ORANGE, cicp(12, 13)), P3_ORANGE),
    "png bt.2020": (png(ORANGE, cicp(9, 14)), BT2020_ORANGE),
    "png narrow range": (png((235, 16, 16), cicp(1, 13, full_range=0)), (255, 0, 0)),
    "pq white": (png((148,) * 3, cicp(9, 16)), HDR_WHITE),
    "pq of 26 nits": (png((97,) * 3, cicp(9, 16)), (100, 100, 100)),
    "pq peak": (png((255,) * 3, cicp(9, 16)), (254, 254, 254)),
    "hlg white": (png((191,) * 3, cicp(9, 18)), HDR_WHITE),
    "hlg of 26 nits": (png((97,) * 3, cicp(9, 18)), (101, 101, 101)),
    "cicp before a profile": (png(GREY, profile_chunk(SRGB_PROFILE), cicp(1, 8)), LINEAR_GREY),
    "a profile before gamma": (png(GREY, gamma(1), profile_chunk(SRGB_PROFILE)), GREY),
    "gamma after a broken profile": (png(GREY, gamma(1), profile_chunk(b"junk")), LINEAR_GREY),
    "srgb before gamma": (png(GREY, gamma(1), SRGB_CHUNK), GREY),
    "a linear profile named srgb": (flat(GREY, icc_profile=linear_profile()), LINEAR_GREY),
    "a pq profile": (flat((148,) * 3, "JPEG", icc_profile=pq_profile()), HDR_WHITE),
    **{f"{f} display p3": (with_nclx(ORANGE, f, 12, 13), P3_ORANGE) for f in ("AVIF", "HEIF")},
    **{f"{f} pq": (with_nclx((148,) * 3, f, 9, 16), HDR_WHITE) for f in ("AVIF", "HEIF")},
    "camera's adobe rgb": (camera_jpeg(0xFFFF, "R03"), ADOBE_ORANGE),
    "camera's srgb": (camera_jpeg(1, "R98"), ORANGE),
    "tiff chromaticities": (
        flat(ORANGE, "TIFF", tiffinfo={318: P3_XY[:2], 319: P3_XY[2:]}),
        P3_ORANGE,
    ),
    "tiff transfer function": (
        flat(GREY, "TIFF", tiffinfo={Tag.TransferFunction: tuple(range(0, 65536, 257))}),
        LINEAR_GREY,
    ),
    "bmp chromaticities": (bmp_v5(ORANGE, bytes(4), P3_XY), P3_ORANGE),
    "bmp gamma": (bmp_v5(GREY, bytes(4), SRGB_XY, gamma=1), LINEAR_GREY),
    "bmp profile": (bmp_v5(GREY, b"DEBM", profile=linear_profile()), LINEAR_GREY),
    "bmp with empty fields": (bmp_v5(ORANGE, bytes(4)), ORANGE),
    "jpeg 2000 profile": (jp2_with_profile(GREY, linear_profile()), LINEAR_GREY),
}


@pytest.mark.parametrize("name", STATED)
def test_stated_colours_are_shown_in_srgb(name):
    data, right = STATED[name]
    assert np.abs(shown(data) - right).max() <= 2


@pytest.mark.parametrize("name", STATED)
def test_an_opened_image_is_shown_as_its_file_is_each_time(name):
    data, _ = STATED[name]
    image = Image.open(io.BytesIO(data))
    for _ in range(2):
        assert np.array_equal(as_displayed(image), shown(data))
    assert np.array_equal(as_displayed(as_displayed(image)), shown(data))


@pytest.mark.parametrize(
    "chunks",
    [
        [gamma(0.45455), chromaticities(SRGB_XY)],
        [gamma(0.45)],
        [SRGB_CHUNK],
        [cicp(1, 13)],
        [cicp(1, 1)],
        [cicp(200, 200)],
        [gamma(0)],
        [chromaticities((0,) * 8)],
        [chromaticities((0.3,) * 8)],
        [png_chunk(b"cICP", b"\x09")],
        [png_chunk(b"tEXt", b"gamma\0001.0"), png_chunk(b"tEXt", b"nclx_profile\0hdr")],
    ],
    ids=lambda chunks: chunks[0][4:12].hex(),
)
def test_tags_that_mean_srgb_or_nothing_change_no_pixel(chunks):
    assert np.array_equal(shown(with_chunks(encode(picture(0)), *chunks)), picture(0))


def test_a_turned_photo_is_converted_as_an_upright_one_is():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    photo, profile = picture(0, (64, 48)), linear_profile()
    turned = encode(photo, "JPEG", icc_profile=profile, exif=exif)
    upright = images.decode_image(encode(photo, "JPEG", icc_profile=profile), 2**20)
    assert np.array_equal(images.decode_image(turned, 2**20), np.rot90(upright, -1))


def test_strips_are_converted_as_the_whole_picture_is(monkeypatch):
    data = with_chunks(encode(picture(0)), cicp(9, 18))
    whole = shown(data)
    monkeypatch.setattr(images, "_STRIP_PIXELS", 500)
    monkeypatch.setattr(images, "_MAX_WHOLE_PIXELS", 500)
    assert np.array_equal(shown(data), whole)


def test_a_colour_does_not_depend_on_those_converted_before_it():
    space = ColourSpace.from_cicp(9, 16)
    used = ColourConverter(space)
    used.convert(picture(0, (400, 300)).crop((0, 0, 300, 300)))
    image = picture(0, (400, 300))
    assert used.convert(image) == ColourConverter(space).convert(image)


@pytest.mark.parametrize("transfer", [16, 18])
def test_hdr_keeps_its_highlights_apart_and_in_order(transfer):
    ramp = Image.linear_gradient("L").resize((1, 256))
    greys = shown(with_chunks(encode(ramp), cicp(9, transfer)))[:, 0, 0]
    assert greys[0] == 0
    assert (np.diff(greys) >= 0).all()
    assert len(set(greys[greys > HDR_WHITE[0]])) > 20
