"""Transparency that a file keeps apart from its pictures, where FFmpeg's decoders do not look."""

from collections.abc import Iterator
from typing import cast

import av
from av.container import InputContainer
from av.packet import PacketSideData, packet_sidedata_type_from_literal
from av.sidedata.sidedata import Type

from tectum.gateway.media.video.packets import VideoPacket
from tectum.runtime.side_data import read_side_data

_LIBVPX_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}


def alpha_track(container: InputContainer, stream: av.VideoStream) -> av.VideoStream | None:
    """An animated AVIF has its transparency in a grey track after the main one."""
    if container.metadata.get("major_brand") != "avis":
        return None
    for other in container.streams.video:
        if other.index > stream.index and other.frames == stream.frames and _is_grey(other):
            return other
    return None


def has_webm_alpha(stream: av.VideoStream) -> bool:
    tags = {name.lower(): value for name, value in stream.metadata.items()}
    return stream.codec_context.name in _LIBVPX_DECODERS and tags.get("alpha_mode") == "1"


class WebmAlphaDecoder:
    """Only libvpx reads the second picture that each packet has for its transparency.

    PyAV passes the container's colours and rotation to FFmpeg's own decoder alone, so that decodes
    one frame, from which they are copied.
    """

    def __init__(self, stream: av.VideoStream) -> None:
        self._own_decoder = stream.codec_context
        libvpx = av.CodecContext.create(_LIBVPX_DECODERS[self._own_decoder.name], "r")
        self._libvpx = cast(av.VideoCodecContext, libvpx)
        self._libvpx.thread_count = self._own_decoder.thread_count
        self._template: av.VideoFrame | None = None

    def decode(self, packet: "VideoPacket | None") -> Iterator[av.VideoFrame]:
        if packet is None:  # These codecs hold no frame back.
            return
        if self._template is None:
            self._template = next(iter(self._own_decoder.decode(packet)), None)
        template = self._template
        if template is not None and (matrix := read_side_data(template, Type.DISPLAYMATRIX)):
            kind = packet_sidedata_type_from_literal("display_matrix")
            side_data = PacketSideData(kind, len(matrix))  # type: ignore[call-arg]
            side_data.update(matrix)
            packet.set_sidedata(side_data)
        for frame in self._libvpx.decode(packet):
            if template is not None:
                frame.colorspace = template.colorspace
                frame.color_range = template.color_range
                frame.color_primaries = template.color_primaries
                frame.color_trc = template.color_trc
            yield frame


def _is_grey(stream: av.VideoStream) -> bool:
    codec = stream.codec_context
    return codec is not None and codec.format is not None and len(codec.format.components) == 1
