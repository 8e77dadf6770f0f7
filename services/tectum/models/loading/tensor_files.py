"""Tensors by name, mapped from disk one at a time so that what was read does not stay resident."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from tectum.runtime.errors import StartupError

_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "I32": torch.int32,
}


class TensorFiles(Mapping[str, Tensor]):
    """A tensor is a view of its file. Copy what is to be kept."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._readers: dict[str, Callable[[], Tensor]] = {}
        for file in files:
            try:
                self._readers.update(_readers(file))
            except Exception as error:
                raise StartupError(f"{file} is damaged: {error}") from None

    def __getitem__(self, name: str) -> Tensor:
        return self._readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


def _readers(file: Path) -> dict[str, Callable[[], Tensor]]:
    if file.suffix != ".safetensors":
        return {name: partial(_read_pickled, file, name) for name in _unpickle(file)}
    with safe_open(file, "pt") as tensors:  # This checks the header against the file.
        names = tensors.keys()
    # The library would parse the header again for each tensor, and with experts a file can hold
    # thousands. Keeping the file open instead would keep all that was read resident.
    with file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        data_start = stream.tell()
    readers: dict[str, Callable[[], Tensor]] = {}
    for name in names:
        dtype = _DTYPES.get(header[name]["dtype"])
        start, end = (data_start + offset for offset in header[name]["data_offsets"])
        if dtype and start % dtype.itemsize == 0:
            readers[name] = partial(_map, file, start, end, dtype, header[name]["shape"])
        else:
            readers[name] = partial(_read_with_library, file, name)
    return readers


def _map(file: Path, start: int, end: int, dtype: torch.dtype, shape: list[int]) -> Tensor:
    mapped = torch.from_file(str(file), shared=False, size=end, dtype=torch.uint8)
    return mapped[start:].view(dtype).view(shape)


def _read_with_library(file: Path, name: str) -> Tensor:
    with safe_open(file, "pt") as tensors:
        tensor: Tensor = tensors.get_tensor(name)
        return tensor


def _read_pickled(file: Path, name: str) -> Tensor:
    return _unpickle(file)[name]


def _unpickle(file: Path) -> dict[str, Tensor]:
    # weights_only keeps the file from running code.
    return dict(torch.load(file, map_location="cpu", weights_only=True, mmap=True))
