"""A request for each file of a folder, all with one question."""

import base64
import hashlib
import json
import mimetypes
import os
from collections.abc import AsyncIterator, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from tectum.batch.files import CHAT_ROUTE, ID_PREFIX, InputLine, Json
from tectum.runtime.arithmetic import ceil_div
from tectum.runtime.errors import StartupError

_CHUNK_BYTES = 3 * 2**18  # A multiple of three, so that chunks of base64 can be joined.
_LEFT_BY_WINDOWS = ("Thumbs.db", "desktop.ini")


@dataclass(frozen=True)
class FileQuestion:
    text: str
    fields: Json  # The rest of a chat's body.
    pages: str = ""  # Of each PDF or TIFF.


@dataclass(frozen=True)
class FileBody:
    """A body that reads its file while it is sent, so that a folder of videos takes no memory."""

    before: bytes
    path: Path
    size: int
    after: bytes

    def __len__(self) -> int:
        return len(self.before) + 4 * ceil_div(self.size, 3) + len(self.after)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        yield self.before
        with self.path.open("rb") as file:
            if os.fstat(file.fileno()).st_size != self.size:
                raise OSError("it has changed since the run began")
            for start in range(0, self.size, _CHUNK_BYTES):
                yield base64.b64encode(file.read(min(_CHUNK_BYTES, self.size - start)))
        yield self.after


def find_files(inputs: Sequence[Path], own_files: Collection[Path]) -> list[Path]:
    """In the order given, and by name within a folder. Hidden files in a folder are passed over."""
    own = {path.resolve() for path in own_files}
    found = [file for path in inputs for file in _files_in(path) if file.resolve() not in own]
    if not found:
        raise StartupError(f"there are no files in {', '.join(map(str, inputs))}")
    return list(dict.fromkeys(found))


def _files_in(path: Path) -> Iterator[Path]:
    def fail(error: OSError) -> NoReturn:
        raise error

    if not path.is_dir():
        path.stat()  # Raises if a name is mistyped.
        yield path
        return
    seen: set[Path] = set()  # A link may lead back to a folder above it.
    for folder, folders, names in os.walk(path, onerror=fail, followlinks=True):
        seen.add(Path(folder).resolve())
        unseen = (name for name in folders if Path(folder, name).resolve() not in seen)
        folders[:] = sorted(filter(_is_shown, unseen))
        yield from (Path(folder, name) for name in sorted(filter(_is_shown, names)))


def _is_shown(name: str) -> bool:
    return not name.startswith(".") and name not in _LEFT_BY_WINDOWS


def request_for(path: Path, question: FileQuestion) -> InputLine:
    """Its id covers the file's contents and the question, so a change to either asks again."""
    media_type = mimetypes.guess_type(f"./{path.name}")[0] or ""
    has_pages = media_type in ("application/pdf", "image/tiff")
    pages = {"pages": question.pages} if question.pages and has_pages else {}
    # The body is written with an empty file, and cut where that file's base64 belongs.
    start, end = f"data:{media_type};base64,", '"}, "type": "file"}'
    part = {"file": {**pages, "file_data": start}, "type": "file"}
    message = {"role": "user", "content": [part, {"type": "text", "text": question.text}]}
    body = json.dumps({"messages": [message], **question.fields}).encode()
    before, _, after = body.partition(end.encode())
    try:
        if not path.is_file():  # Reading a pipe or a device might never end.
            raise OSError(0, "it is not a regular file")
        with path.open("rb") as file:
            contents = hashlib.file_digest(file, "sha256")
            sent = FileBody(before, path, file.tell(), end.encode() + after)
    except OSError as error:
        name = hashlib.sha256(os.fsencode(path)).hexdigest()[:24]
        return InputLine(ID_PREFIX + name, str(path), problem=f"cannot read it: {error.strerror}")
    contents.update(body)
    return InputLine(ID_PREFIX + contents.hexdigest()[:24], str(path), CHAT_ROUTE, sent)
