"""Finding a model's files, and telling whether two services have the same ones."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blake3 import blake3
from huggingface_hub import snapshot_download

from tectum.protocol.digest import digest
from tectum.runtime.errors import StartupError

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_PROBES_PER_TENSOR, _PROBE_BYTES = 4, 4096


@dataclass(frozen=True)
class Checkpoint:
    folder: Path

    @classmethod
    def find(cls, model: str, *, with_weights: bool) -> "Checkpoint":
        """A folder as it is, or a hub name, downloaded if need be."""
        folder = Path(model).expanduser()
        if not folder.is_dir():
            patterns = [*_SMALL_FILES, "model*.safetensors"] if with_weights else _SMALL_FILES
            try:
                files = snapshot_download(model, allow_patterns=patterns, ignore_patterns="*/*")
            except Exception as error:
                raise StartupError(
                    f"{model!r} is not a folder, and could not be downloaded from the Hugging "
                    f"Face hub: {error}"
                ) from None
            folder = Path(str(files))
        if not (folder / "config.json").is_file():
            raise StartupError(f"{folder} is not a model: it has no config.json")
        return cls(folder)

    def read_json(self, name: str) -> dict[str, Any]:
        """A file's contents, or nothing if the checkpoint lacks it."""
        file = self.folder / name
        try:
            return dict(json.loads(file.read_bytes())) if file.is_file() else {}
        except (TypeError, ValueError) as error:
            raise StartupError(f"{file} is not a JSON object: {error}") from None

    def weight_files(self) -> list[Path]:
        index = self.read_json("model.safetensors.index.json").get("weight_map", {})
        files = [
            self.folder / name for name in sorted(set(index.values()) or {"model.safetensors"})
        ]
        for file in files:
            if not file.is_file():
                raise StartupError(f"{file} is missing; weights must be in the safetensors format")
        return files

    def config_digest(self) -> bytes:
        names = ("config.json", "preprocessor_config.json", "processor_config.json")
        return digest(json.dumps([self.read_json(name) for name in names], sort_keys=True).encode())

    def weights_digest(self) -> bytes:
        """Samples every tensor: enough to tell fine-tunes apart without reading all of them."""
        hasher = blake3()
        for path in self.weight_files():
            with path.open("rb") as file:
                header = file.read(int.from_bytes(file.read(8), "little"))
                hasher.update(header)
                tensors = json.loads(header)
                tensors.pop("__metadata__", None)
                for start, end in (tensor["data_offsets"] for tensor in tensors.values()):
                    for probe in range(_PROBES_PER_TENSOR):
                        file.seek(
                            8 + len(header) + start + (end - start) * probe // _PROBES_PER_TENSOR
                        )
                        hasher.update(file.read(_PROBE_BYTES))
        return hasher.digest()
