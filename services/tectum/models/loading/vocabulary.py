"""A checkpoint's tokenizer, and the tokens that end an answer."""

from typing import Any

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.loading.torchless import torch_hidden
from tectum.runtime.errors import StartupError


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    with torch_hidden():
        from transformers import AutoTokenizer

        try:
            tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
        except Exception as error:
            raise StartupError(
                f"cannot load the tokenizer in {checkpoint.folder}: {error}"
            ) from None
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def stop_token_ids(checkpoint: Checkpoint, tokenizer: Any) -> frozenset[int]:
    config = checkpoint.read_json("generation_config.json")
    if not config:  # transformers then makes one from the model's config.
        config = checkpoint.read_json("config.json")
        if config.get("eos_token_id") is None:
            config = config.get("text_config") or {}
    listed = config.get("eos_token_id")
    ids = [*(listed if isinstance(listed, list) else [listed]), tokenizer.eos_token_id]
    return frozenset(token_id for token_id in ids if token_id is not None)
