"""Tensors by name, mapped from disk so that little of what was read stays resident."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from tectum.runtime.errors import StartupError

# Opening a file parses its header, which with experts lists thousands of tensors. Keeping it open
# keeps all that was read of it resident. So it is opened again after this much.
_BYTES_PER_OPENING = 32 * 2**20


class TensorFiles(Mapping[str, Tensor]):
    """A tensor is a view of its file. Copy what is to be kept."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._files: dict[str, Path] = {}
        self._opened: dict[Path, Any] = {}
        self._bytes_read = 0
        for file in files:
            try:
                self._files.update(dict.fromkeys(_names_in(file), file))
            except Exception as error:
                raise StartupError(f"{file} is damaged: {error}") from None

    def __getitem__(self, name: str) -> Tensor:
        file = self._files[name]
        if file.suffix != ".safetensors":
            return _unpickle(file)[name]
        if file not in self._opened:
            self._opened[file] = safe_open(file, "pt")
        tensor: Tensor = self._opened[file].get_tensor(name)
        self._bytes_read += tensor.nbytes
        if self._bytes_read >= _BYTES_PER_OPENING:
            self._opened, self._bytes_read = {}, 0
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def _names_in(file: Path) -> list[str]:
    if file.suffix != ".safetensors":
        return list(_unpickle(file))
    with safe_open(file, "pt") as tensors:
        return list(tensors.keys())


def _unpickle(file: Path) -> dict[str, Tensor]:
    # weights_only keeps the file from running code.
    return dict(torch.load(file, map_location="cpu", weights_only=True, mmap=True))
