"""Turns the flags that the encoder and decode share into a back end and a loader of weights."""

import logging

import torch

from tectum.models.layers.awq import awq_group_size
from tectum.models.layers.loader import Loader
from tectum.models.layers.tensor_files import TensorFiles
from tectum.models.registry import Model
from tectum.runtime.errors import StartupError
from tectum.runtime.host import keep_freed_memory, usable_cores
from tectum.runtime.settings import Settings
from tectum.v1.common_pb2 import ModelIdentity
from tectum_kernels import Backend, cpu
from tectum_kernels.reference import ReferenceBackend

logger = logging.getLogger(__name__)


def open_weights(model: Model, settings: Settings) -> tuple[Loader, ModelIdentity]:
    backend = _backend(settings)
    group_size = awq_group_size(model.checkpoint, settings.quantization)
    loader = Loader(TensorFiles(model.checkpoint.weight_files()), backend, group_size)
    identity = ModelIdentity(
        config_digest=model.checkpoint.config_digest(),
        weights_digest=model.checkpoint.weights_digest(),
        dtype=str(backend.dtype).removeprefix("torch."),
    )
    return loader, identity


def size_for_units(model: Model, dtype: str, given: int | None, usual: int, flag: str) -> int:
    """The bytes of a store of embeddings. The default holds any unit; a setting may not."""
    rows = model.spec.media.largest_unit_rows if model.spec.media else 0
    largest = rows * model.spec.embedding_row_bytes(dtype)
    if given is not None and given < largest:
        logger.warning(
            "%s is %d, but this model's units take up to %d bytes; larger ones will be refused",
            *(flag, given, largest),
        )
    return given or max(usual, 2 * largest)


def _backend(settings: Settings) -> Backend:
    if settings.dtype in ("float16", "half"):
        logger.warning(
            "the CPU kernels have no float16, so --dtype %s runs as bfloat16", settings.dtype
        )
    dtype = torch.float32 if settings.dtype in ("float32", "float") else torch.bfloat16
    threads = settings.threads or usable_cores()
    backend: Backend
    if settings.kernels == "reference":
        torch.set_num_threads(threads)
        backend = ReferenceBackend(dtype)
    else:
        # torch only moves data here, and its workers would spin against ours.
        torch.set_num_threads(1)
        cpu.set_thread_count(threads)
        try:
            backend = cpu.CpuBackend(
                dtype, None if settings.kernels == "auto" else settings.kernels
            )
        except ValueError as error:
            raise StartupError(f"{error} (--kernels)") from None
    keep_freed_memory()
    logger.info("back end: %s, %s, %d threads", backend.name, str(dtype)[len("torch.") :], threads)
    return backend
