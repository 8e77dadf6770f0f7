"""How a checkpoint says that its vectors are made, in the files of sentence-transformers."""

import json
from dataclasses import dataclass
from typing import Any, Self

from tectum.models.loading.checkpoint import Checkpoint
from tectum.protocol.pooling import PoolingMode
from tectum.runtime.errors import StartupError, quoted

_USUAL_FOLDER = "1_Pooling"
# Older versions wrote a switch for each mode.
_MODES_BY_SWITCH = {
    "pooling_mode_cls_token": PoolingMode.FIRST,
    "pooling_mode_max_tokens": PoolingMode.MAX,
    "pooling_mode_mean_tokens": PoolingMode.MEAN,
    "pooling_mode_mean_sqrt_len_tokens": PoolingMode.MEAN_SQRT_LENGTH,
    "pooling_mode_weightedmean_tokens": PoolingMode.WEIGHTED_MEAN,
    "pooling_mode_lasttoken": PoolingMode.LAST,
}
_KNOWN_MODULES = {"Transformer", "Pooling", "Normalize", "LogitScore"}


@dataclass(frozen=True)
class PoolingConfig:
    """The defaults are for a checkpoint that says nothing."""

    mode: PoolingMode = PoolingMode.LAST
    normalize: bool = True
    default_instruction: str = ""
    # A reranker's token for "yes" and, if it has one, for "no".
    score_token_ids: tuple[int, ...] = ()
    is_for_embeddings: bool = False
    # Why the checkpoint's own vectors cannot be made. It may still be able to generate.
    problem: str = ""

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        try:
            return cls(**_read(checkpoint))
        except (StartupError, ValueError, LookupError, TypeError, AttributeError) as error:
            return cls(problem=f"the model's pooling config cannot be followed: {error}")


def _read(checkpoint: Checkpoint) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    folders = _module_folders(checkpoint)
    if unknown := folders.keys() - _KNOWN_MODULES:
        raise ValueError(f"modules.json has a {min(unknown)} module, which is not supported")
    if "Pooling" in folders:
        fields["is_for_embeddings"] = True
        fields["mode"] = _mode(_module_config(checkpoint, folders["Pooling"]))
        fields["normalize"] = "Normalize" in folders
        general = checkpoint.read_json("config_sentence_transformers.json")
        if name := general.get("default_prompt_name"):
            fields["default_instruction"] = str(general["prompts"][name])
    if "LogitScore" in folders:
        config = _module_config(checkpoint, folders["LogitScore"])
        token_ids = (config["true_token_id"], config.get("false_token_id"))
        fields["score_token_ids"] = tuple(int(i) for i in token_ids if i is not None)
    return fields


def _module_folders(checkpoint: Checkpoint) -> dict[str, str]:
    """By each module's class."""
    listing = checkpoint.folder / "modules.json"
    if not listing.is_file():
        has_pooling = (checkpoint.folder / _USUAL_FOLDER).is_dir()
        return {"Pooling": _USUAL_FOLDER, "Normalize": ""} if has_pooling else {}
    modules = json.loads(listing.read_bytes())
    return {module["type"].rpartition(".")[2]: module["path"] for module in modules}


def _module_config(checkpoint: Checkpoint, folder: str) -> dict[str, Any]:
    config = checkpoint.read_json(f"{folder}/config.json")
    if not config:
        raise ValueError(f"{folder}/config.json is missing")
    return config


def _mode(config: dict[str, Any]) -> PoolingMode:
    switched = [mode for switch, mode in _MODES_BY_SWITCH.items() if config.get(switch)]
    given = config.get("pooling_mode") or switched or PoolingMode.MEAN
    modes = given if isinstance(given, list) else [given]
    if len(modes) != 1:
        raise ValueError(f"it joins the modes {quoted([*map(str, modes)])}, and one is supported")
    return PoolingMode(modes[0])
