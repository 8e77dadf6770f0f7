"""A decoded frame as the JPEG that is sent: as a player shows it, and not too large."""

import io
from fractions import Fraction

import av

from tectum.runtime.errors import InvalidRequest
from tectum.runtime.settings import Settings
from tectum.runtime.video_frames import FrameConverter
from tectum.watch.decoding import SourceError

_QUALITY = 85


class JpegMaker:
    def __init__(self, pixel_aspect: Fraction | None, max_side: int) -> None:
        self._converter = FrameConverter(pixel_aspect, Settings.max_media_pixels)
        self._max_side = max_side

    def jpeg_of(self, frame: av.VideoFrame) -> bytes:
        try:
            image = self._converter.to_image(frame)
        except InvalidRequest as error:
            raise SourceError(str(error)) from None
        image.thumbnail((self._max_side, self._max_side))
        file = io.BytesIO()
        image.save(file, "JPEG", quality=_QUALITY)
        return file.getvalue()
