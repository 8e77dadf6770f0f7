"""Reads a frame's side data. Use this, because `frame.side_data` alone can crash the process."""

import ctypes
import gc

import av
from av.dictionary import Dictionary
from av.sidedata.sidedata import Type


def read_side_data(frame: av.VideoFrame, kind: Type) -> bytes | None:
    entries = frame.side_data
    # PyAV 18 wraps each entry's metadata in an object that frees it, though the frame frees it
    # too. FFmpeg gives metadata to a PNG's colour profile. A reference that is never dropped
    # leaves the freeing to the frame, at the cost of those few bytes of wrapper.
    for part in gc.get_referents(*entries.values()):
        if isinstance(part, Dictionary) and len(part) > 0:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(part))
    entry = entries.get(kind)
    return None if entry is None else bytes(entry)
