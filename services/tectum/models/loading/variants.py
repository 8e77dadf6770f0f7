"""Tells apart decode pods that share a checkpoint, and yet would not give the same answer."""

from tectum.models.loading.checkpoint import ADAPTER_WEIGHT_FILES, Checkpoint, fetch_folder
from tectum.protocol.digest import digest
from tectum.runtime.settings import Settings
from tectum.v1.common_pb2 import ModelIdentity


def variant_digests(identity: ModelIdentity, settings: Settings) -> dict[str, bytes]:
    """A digest of the weights as they are run: by adapter, and under "" for the base model.

    The identity cannot cover these things, because it also pairs a decode pod with encoders.
    """
    rounding = b"int8" if settings.quantization == "int8" else b""
    if settings.kv_cache_dtype != "auto":
        rounding += b"fp8 cache"
    base = digest(
        identity.config_digest, identity.weights_digest, identity.dtype.encode(), rounding
    )
    digests = {"": base}
    for name, source in settings.adapters.items():
        adapter = Checkpoint(fetch_folder(source, ADAPTER_WEIGHT_FILES))
        files = [
            adapter.folder / "adapter_config.json",
            *adapter.weight_files(ADAPTER_WEIGHT_FILES),
        ]
        digests[name] = digest(base, *(file.read_bytes() for file in files))
    return digests
