"""What decoding a video takes, which the gateway reserves before a worker begins."""

# A decoder's reference frames, and the frames that wait to be resized.
_BYTES_PER_FRAME_PIXEL = 80


def memory_to_decode(frame_size: tuple[int, int], source_bytes: int) -> int:
    width, height = frame_size
    return _BYTES_PER_FRAME_PIXEL * width * height + 2 * source_bytes
