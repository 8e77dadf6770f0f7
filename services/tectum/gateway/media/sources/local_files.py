"""file:// URLs, which may name only files inside one folder."""

import asyncio
import os
import stat
from pathlib import Path
from typing import BinaryIO
from urllib.parse import unquote, urlsplit

from tectum.gateway.context import CountBytes
from tectum.runtime.errors import InvalidRequest, quoted


async def read_file_url(url: str, root: str | None, count_bytes: CountBytes) -> bytes:
    if not root:
        raise InvalidRequest("file:// URLs are turned off (--allowed-local-media-path)")
    try:
        file, size = await asyncio.to_thread(_open, url, root)
        with file:
            count_bytes(size)
            return await asyncio.to_thread(file.read, size)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise InvalidRequest(f"cannot read {quoted(url)}: {reason}") from None


def _open(url: str, root: str) -> tuple[BinaryIO, int]:
    parts = urlsplit(url, allow_fragments=False)
    if parts.netloc not in ("", "localhost") or not parts.path.startswith("/"):
        raise InvalidRequest(f"{quoted(url)} must have the form file:///absolute/path")
    # People paste paths into URLs as they are, so "?" and "#" are taken as part of the name.
    name = f"{parts.path}?{parts.query}" if parts.query else parts.path
    path = Path(os.path.realpath(unquote(name)))
    # Checked before the file is touched, so that the answer says nothing about files outside.
    if not path.is_relative_to(os.path.realpath(root)):
        raise InvalidRequest(
            f"{quoted(url)} is outside the allowed folder (--allowed-local-media-path)"
        )
    # Without O_NONBLOCK, opening a named pipe would wait for its writer.
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        os.close(descriptor)
        raise InvalidRequest(f"{quoted(url)} is not a regular file")
    return os.fdopen(descriptor, "rb"), status.st_size
