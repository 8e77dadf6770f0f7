"""Finding a model's files, and telling whether two services have the same ones."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from huggingface_hub import constants, get_session, snapshot_download

from tectum.protocol.digest import digest
from tectum.runtime.errors import StartupError, quoted

if TYPE_CHECKING:  # The settings import pydantic, which `make test-gpu` runs without.
    from tectum.runtime.settings import Settings

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
# Only those of sentence-transformers are wanted, whose names are such as 1_Pooling.
_OTHER_FOLDERS = ["[!0-9]*/*", "[0-9][!_]*/*"]
# In order of preference. Older models, such as OPT, were published only in the second format.
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
ADAPTER_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_CONFIG_FILES = (
    "config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
_GPTQ_FILE = "quantize_config.json"
_PROBES_PER_TENSOR = 4
_PROBES_PER_FILE = 4096
_PROBE_BYTES = 4096


@dataclass(frozen=True)
class Checkpoint:
    folder: Path

    @classmethod
    def find(cls, model: str, *, with_weights: bool, **hub_options: Any) -> "Checkpoint":
        """A folder as it is, or a hub name, downloaded if need be."""
        folder = fetch_folder(model, _WEIGHT_FILES if with_weights else (), **hub_options)
        if not (folder / "config.json").is_file():
            raise StartupError(f"{folder} is not a model: it has no config.json")
        return cls(folder)

    @classmethod
    def of(cls, settings: "Settings", *, with_weights: bool) -> "Checkpoint":
        hub_options = {"revision": settings.revision, "cache_dir": settings.download_dir}
        with_weights = with_weights and settings.load_format != "dummy"
        return cls.find(settings.model, with_weights=with_weights, **hub_options)

    def read_json(self, name: str) -> dict[str, Any]:
        """A file's contents, or nothing if the checkpoint lacks it."""
        file = self.folder / name
        try:
            return dict(json.loads(file.read_bytes())) if file.is_file() else {}
        except (TypeError, ValueError) as error:
            raise StartupError(f"{file} is not a JSON object: {error}") from None

    def quantization_config(self) -> dict[str, Any]:
        """How the weights are quantized, wherever their writer put it. It is empty for floats."""
        config = self.read_json("config.json")
        given = (
            config.get("quantization_config")
            or (config.get("text_config") or {}).get("quantization_config")
            or config.get("compression_config")
            or {}
        )
        if not isinstance(given, dict):
            raise StartupError(f"the model's quantization_config is {quoted(given)}, not an object")
        # GPTQ's tools keep a file of their own, and the older ones wrote nothing in config.json.
        if given.get("quant_method", "gptq") == "gptq" and (own := self.read_json(_GPTQ_FILE)):
            return {"quant_method": "gptq"} | own | given
        return given

    def weight_files(self, formats: tuple[str, ...] = _WEIGHT_FILES) -> list[Path]:
        for name in formats:
            shards = set(self.read_json(f"{name}.index.json").get("weight_map", {}).values())
            files = [self.folder / shard for shard in sorted(shards or [name])]
            missing = [file for file in files if not file.is_file()]
            if not missing:
                return files
            if len(missing) < len(files):
                raise StartupError(f"{missing[0]} is missing")
        raise StartupError(f"{self.folder} has no weights: no {' and no '.join(formats)}")

    def config_digest(self) -> bytes:
        configs = [self.read_json(name) for name in _CONFIG_FILES]
        return digest(json.dumps(configs, sort_keys=True).encode())

    def weights_digest(self) -> bytes:
        """Samples every tensor: enough to tell fine-tunes apart without reading all of them."""
        hasher = hashlib.sha256()
        # These settings say what the bytes mean, and may come from a file that is not a config's.
        if (quantization := self.quantization_config()).get("quant_method") == "gptq":
            hasher.update(json.dumps(quantization, sort_keys=True).encode())
        for path in self.weight_files():
            with path.open("rb") as file:
                for start, size in _probes(path, file):
                    file.seek(start)
                    hasher.update(file.read(size))
        return hasher.digest()


def fetch_folder(name: str, weight_files: tuple[str, ...], **hub_options: Any) -> Path:
    """A local folder, or a hub repository's small files and the first weight format it has."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if not weight_files:
        return _download(name, _SMALL_FILES, hub_options)
    for file in weight_files:
        with_shards = file.replace(".", "*.")
        folder = _download(name, [*_SMALL_FILES, with_shards], hub_options)
        if any(folder.glob(with_shards)):
            break
    return folder


def _download(name: str, patterns: list[str], hub_options: dict[str, Any]) -> Path:
    hooks = get_session().event_hooks["request"]
    if _add_missing_timeouts not in hooks:
        hooks.append(_add_missing_timeouts)
    try:
        folder = snapshot_download(
            name, allow_patterns=patterns, ignore_patterns=_OTHER_FOLDERS, **hub_options
        )
    except Exception as error:
        raise StartupError(
            f"{name!r} is not a folder, and could not be downloaded from the Hugging Face "
            f"hub: {error}"
        ) from None
    return Path(str(folder))


def _add_missing_timeouts(request: Any) -> None:
    """The library lists a model with no timeout, so a silent hub would hang the start for ever."""
    seconds = constants.HF_HUB_ETAG_TIMEOUT
    given = request.extensions.get("timeout", {})
    phases = ("connect", "write", "read", "pool")
    request.extensions["timeout"] = {phase: given.get(phase) or seconds for phase in phases}


def _probes(path: Path, file: BinaryIO) -> Iterator[tuple[int, int]]:
    """The offset and the size of each stretch of a weight file that goes into its digest."""
    if path.suffix != ".safetensors":  # Its tensors cannot be located without unpickling.
        size = path.stat().st_size
        yield from ((size * i // _PROBES_PER_FILE, _PROBE_BYTES) for i in range(_PROBES_PER_FILE))
        return
    header = file.read(int.from_bytes(file.read(8), "little"))
    tensors = json.loads(header)
    tensors.pop("__metadata__", None)
    yield 8, len(header)
    data_start = 8 + len(header)
    for tensor in tensors.values():
        start, end = tensor["data_offsets"]
        for probe in range(_PROBES_PER_TENSOR):
            yield data_start + start + (end - start) * probe // _PROBES_PER_TENSOR, _PROBE_BYTES
