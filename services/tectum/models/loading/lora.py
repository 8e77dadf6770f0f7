"""Reads a PEFT LoRA adapter, refusing any that would not run as it was trained."""

import math
import re
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from tectum.models.loading.checkpoint import ADAPTER_WEIGHT_FILES, Checkpoint, fetch_folder
from tectum.models.loading.lora_config import why_not_plain
from tectum.models.loading.tensor_files import TensorFiles
from tectum.runtime.errors import StartupError
from tectum_kernels.lora import Factors

# Each release of transformers has put the decoder's layers under another prefix.
_DECODER_LAYER = re.compile(r"(?:(?:model|language_model|text_model|decoder)\.)*(layers\.\d+\..+)")
_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")


class LoraAdapter:
    def __init__(self, name: str, source: str, max_rank: int | None) -> None:
        self.name = name
        files = Checkpoint(fetch_folder(source, ADAPTER_WEIGHT_FILES))
        self._config = files.read_json("adapter_config.json")
        self._check_config(files)
        self._tensors = TensorFiles(files.weight_files(ADAPTER_WEIGHT_FILES))
        self._max_rank = max_rank
        # From a layer's name here to its name in the adapter, until the model claims it.
        self._unclaimed: dict[str, str] = {}
        for tensor in self._tensors:
            lora = _TENSOR.fullmatch(tensor)
            layer = _DECODER_LAYER.fullmatch(lora[1]) if lora else None
            if not (lora and layer):
                raise self._refusal(
                    f"it changes {tensor}, and only the linear layers inside the language "
                    "model's blocks can be adapted"
                )
            self._unclaimed[layer[1]] = lora[1]
        if not self._unclaimed:
            raise self._refusal("it has no weights")
        self.changes_experts = any("experts" in layer.split(".") for layer in self._unclaimed)

    def claim(self, outputs: Mapping[str, int], inputs: int) -> Factors | None:
        """The A and B matrices for layers that are fused into one, or None if none is adapted."""
        lora_a, lora_b = self._fused(outputs, inputs)
        return _padded(lora_a, lora_b, len(lora_a)) if len(lora_a) else None

    def claim_experts(
        self, experts: str, count: int, stack: str, outputs: Mapping[str, int], inputs: int
    ) -> Factors | None:
        """The same for one product of each expert, as [count, rank, in] and [count, out, rank].

        PEFT adapts either the parameter `stack`, or each expert's modules, named by `outputs`.
        """
        if stacked := self._stacked(experts, count, stack, sum(outputs.values()), inputs):
            return _padded(*stacked, stacked[0].shape[1])
        each = [
            self._fused({f"{experts}.{n}.{name}": size for name, size in outputs.items()}, inputs)
            for n in range(count)
        ]
        rank = max(len(lora_a) for lora_a, _ in each)
        if rank == 0:
            return None
        all_a, all_b = zip(*(_padded(*factors, rank) for factors in each), strict=True)
        return torch.stack(all_a), torch.stack(all_b)

    def check_all_claimed(self) -> None:
        if self._unclaimed:
            name = next(iter(self._unclaimed.values()))
            lora_a, lora_b = self._factors(name)
            raise self._refusal(
                f"it changes {name}, which this model does not have as a linear layer of "
                f"{list(lora_b.shape)} times {list(lora_a.shape)}"
            )

    def _fused(self, outputs: Mapping[str, int], inputs: int) -> Factors:
        matrices = [self._matrices(name, size, inputs) for name, size in outputs.items()]
        return torch.cat([a for a, _ in matrices]), torch.block_diag(*(b for _, b in matrices))

    def _matrices(self, layer: str, outputs: int, inputs: int) -> Factors:
        name = self._unclaimed.pop(_without_prefix(layer), None)
        if name is None:
            return torch.zeros(0, inputs), torch.zeros(outputs, 0)
        lora_a, lora_b = self._factors(name)
        rank = len(lora_a)
        if (lora_a.shape, lora_b.shape) != ((rank, inputs), (outputs, rank)):
            raise self._refusal(
                f"its {name} is {list(lora_b.shape)} times {list(lora_a.shape)}, but this "
                f"model's is {[outputs, inputs]}"
            )
        return lora_a.float(), lora_b.float() * self._scaling(self._target(name), rank)

    def _stacked(
        self, experts: str, count: int, stack: str, outputs: int, inputs: int
    ) -> Factors | None:
        # PEFT wraps the module once for each of its target_parameters, and the tensors' names do
        # not say which is which. Their shapes do: an expert's two products never have the same.
        for wrapper in (f"{experts}.base_layer", experts):
            name = self._unclaimed.get(key := _without_prefix(wrapper))
            if name is None:
                continue
            lora_a, lora_b = self._factors(name)
            rank = len(lora_a) // count
            if (lora_a.shape, lora_b.shape) == ((count * rank, inputs), (outputs, rank * count)):
                del self._unclaimed[key]
                scaling = self._scaling(f"{name.removesuffix('.base_layer')}.{stack}", rank)
                by_expert = lora_b.float().view(outputs, rank, count).permute(2, 0, 1)
                return lora_a.float().view(count, rank, inputs), by_expert * scaling
        return None

    def _factors(self, name: str) -> Factors:
        halves = [f"base_model.model.{name}.lora_{half}.weight" for half in "AB"]
        if not all(half in self._tensors for half in halves):
            raise self._refusal(f"it has only one of the two factors of {name}")
        return self._tensors[halves[0]], self._tensors[halves[1]]

    def _target(self, module: str) -> str:
        """The name that alpha_pattern is matched with. A router is adapted as a parameter."""
        weight = f"{module}.weight"
        parameters = self._config.get("target_parameters") or ()
        return weight if any(f".{weight}".endswith(f".{each}") for each in parameters) else module

    def _scaling(self, target: str, rank: int) -> float:
        """What B is multiplied by. It refuses a rank over the limit."""
        if self._max_rank and rank > self._max_rank:
            raise self._refusal(f"its rank is {rank}, over {self._max_rank} (--max-lora-rank)")
        alpha: float = self._config.get("lora_alpha", 8)
        for pattern, override in (self._config.get("alpha_pattern") or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", target):
                alpha = override
                break
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

    def _check_config(self, files: Checkpoint) -> None:
        if not self._config:
            raise self._refusal(f"{files.folder} has no adapter_config.json")
        if reason := why_not_plain(self._config):
            raise self._refusal(reason)

    def _refusal(self, reason: str) -> StartupError:
        return StartupError(f"the adapter {self.name!r} cannot be served: {reason}")


def _without_prefix(layer: str) -> str:
    in_decoder = _DECODER_LAYER.fullmatch(layer)
    return in_decoder[1] if in_decoder else layer


def _padded(lora_a: Tensor, lora_b: Tensor, rank: int) -> Factors:
    """With zeros up to `rank`, or one more: the kernels need an even number of inputs for B."""
    padding = rank + rank % 2 - lora_b.shape[-1]
    return functional.pad(lora_a, (0, 0, 0, padding)), functional.pad(lora_b, (0, padding))
