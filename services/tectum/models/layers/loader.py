"""Reads a checkpoint one tensor at a time, straight into the back end's layout."""

import logging
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tectum.models.checkpoint import Checkpoint
from tectum.runtime.errors import StartupError
from tectum_kernels import Activation, Backend, LinearWeights

logger = logging.getLogger(__name__)

_PROGRESS_SECONDS = 2


class Loader:
    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        self.backend = backend
        self._files: dict[str, Path] = {}
        for file in checkpoint.weight_files():
            try:
                with safe_open(file, "pt") as tensors:
                    self._files.update(dict.fromkeys(tensors.keys(), file))
            except SafetensorError as error:
                raise StartupError(f"{file} is damaged: {error}") from None

    def has(self, name: str) -> bool:
        return name in self._files

    def tensor(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        if name not in self._files:
            raise StartupError(f"the checkpoint has no tensor {name}")
        # The file is mapped anew for each tensor, so that what was read does not stay resident.
        with safe_open(self._files[name], "pt") as tensors:
            tensor: Tensor = tensors.get_tensor(name)
            if tensor.shape != shape:
                raise StartupError(f"{name} is {list(tensor.shape)}; the config implies {[*shape]}")
            return tensor.to(dtype, copy=True)

    def linear(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        *,
        bias: bool,
        activation: Activation = Activation.NONE,
    ) -> LinearWeights:
        """One layer out of several that read the same input, given as name: output features."""
        dtype, layers = self.backend.dtype, outputs.items()
        weights = [
            self.tensor(f"{name}.weight", size, inputs, dtype=dtype) for name, size in layers
        ]
        biases = [self.tensor(f"{name}.bias", size) for name, size in layers if bias]
        return self.backend.pack(
            torch.cat(weights), torch.cat(biases) if bias else None, activation
        )

    def layers(self, prefix: str, count: int) -> Iterator[str]:
        """The names of a stack's layers. A slow load logs how far it has come."""
        logged_at = time.monotonic()
        for index in range(count):
            if time.monotonic() > logged_at + _PROGRESS_SECONDS:
                logger.info("loading weights: layer %d of %d", index + 1, count)
                logged_at = time.monotonic()
            yield f"{prefix}.{index}"
