"""Turns the flags that the encoder and decode share into a loader of weights."""

import logging
from collections.abc import Mapping

from torch import Tensor

from tectum.models.layers.ranks import ALONE, Ranks
from tectum.models.loading.backends import choose_backend, lacks_int8_dot_product
from tectum.models.loading.dummy_weights import DUMMY_DIGEST, DummyWeights
from tectum.models.loading.loader import TOWER_INT8_GROUP, Loader
from tectum.models.loading.tensor_files import TensorFiles
from tectum.models.quantization.methods import method_of
from tectum.models.registry import RegisteredModel
from tectum.runtime.errors import StartupError
from tectum.runtime.settings import Settings
from tectum.v1.common_pb2 import ModelIdentity
from tectum_kernels import Int8Weight

logger = logging.getLogger(__name__)


def open_weights(
    model: RegisteredModel, settings: Settings, ranks: Ranks = ALONE, *, for_tower: bool = False
) -> tuple[Loader, ModelIdentity]:
    method = method_of(model.checkpoint, settings.quantization)
    if method and settings.load_format == "dummy":
        raise StartupError(
            f"--load-format dummy makes only plain floats, but the model is in {method.name}"
        )
    backend = choose_backend(settings, ranks)
    # The tower has a flag of its own, because its embeddings serve decode pods of either kind.
    flag = "--encoder-quantization" if for_tower else "--quantization"
    int8 = (settings.encoder_quantization if for_tower else settings.quantization) == "int8"
    int8_tower = int8 and for_tower
    if int8 and backend.is_asynchronous:
        raise StartupError(f"{flag} int8 is for CPUs: use --device cpu, or a quantized checkpoint")
    tensors: Mapping[str, Tensor]
    if settings.load_format != "dummy":
        tensors = TensorFiles(model.checkpoint.weight_files())
        weights_digest = model.checkpoint.weights_digest()
    else:
        logger.warning("the weights are random (--load-format dummy), so answers mean nothing")
        tensors, weights_digest = DummyWeights(backend.device, backend.dtype), DUMMY_DIGEST
    group_size = TOWER_INT8_GROUP if for_tower else Int8Weight.group_size
    loader = Loader(tensors, backend, method, ranks, int8=int8, int8_group_size=group_size)
    identity = ModelIdentity(
        config_digest=model.checkpoint.config_digest(),
        weights_digest=weights_digest,
        dtype=str(backend.dtype).removeprefix("torch."),
        encoder_quantization="int8" if int8_tower else "",
    )
    if int8_tower:
        logger.info("the vision tower's blocks run in int8 (--encoder-quantization)")
        if lacks_int8_dot_product(settings):
            logger.warning(
                "the back end %s has no 8-bit dot product, so --encoder-quantization int8 gains "
                "less here",
                backend.name,
            )
    if method and ranks.rank == 0 and not for_tower:
        logger.info(
            "quantization: %s. The checkpoint's scales for activations and the KV cache are not "
            "used. Activations stay in %s, except in large W8A8 steps on FP8 matrix units",
            method.name,
            identity.dtype,
        )
    return loader, identity


def size_for_units(
    model: RegisteredModel, dtype: str, given: int | None, usual: int, flag: str
) -> int:
    """The bytes of a store of embeddings: `given` by `flag`, or else enough for any unit."""
    rows = model.spec.media.largest_unit_rows if model.spec.media else 0
    largest = rows * model.spec.embedding_row_bytes(dtype)
    if given is not None and given < largest:
        logger.warning(
            "%s is %d, but this model's units take up to %d bytes; larger ones will be refused",
            flag,
            given,
            largest,
        )
    return given or max(usual, 2 * largest)
