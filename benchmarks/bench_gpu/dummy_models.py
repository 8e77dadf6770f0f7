"""The models that are served: a folder of configs for each, and the work that its shapes imply."""

import itertools
import json
import math
import string
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.published import QWEN2_5_VL_7B, QWEN3_5_0_8B, PublishedModel, qwen3_5_text
from tests.support.tiny_tokenizers import QWEN3_5_TEMPLATE, QWEN_TEMPLATE

Json = dict[str, Any]

_CONTROL_NAMES = "endoftext im_start im_end vision_start vision_end image_pad video_pad"
_CONTROLS = [*(f"<|{name}|>" for name in _CONTROL_NAMES.split()), "<think>", "</think>"]
_BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
_BFLOAT16_BYTES = 2


@dataclass(frozen=True)
class DummyModel:
    name: str
    config: Json
    processor: Json
    template: str
    sampling: Json

    @property
    def text(self) -> Json:
        return dict(self.config.get("text_config", self.config))

    @property
    def step_bytes(self) -> int:
        """The matrices that a step reads: the layers' and the lm_head, but not embed_tokens."""
        lm_head: int = self.text["vocab_size"] * self.text["hidden_size"]
        return _BFLOAT16_BYTES * (self._layer_weights() + lm_head)

    def prefill_flop(self, tokens: int) -> int:
        """The layers' products, and causal attention. The delta rule's few are not counted."""
        text = self.text
        attending = text["num_hidden_layers"] // text.get("full_attention_interval", 1)
        attention: int = 2 * attending * text["num_attention_heads"] * self._head_size() * tokens**2
        return 2 * self._layer_weights() * tokens + attention

    def words(self) -> list[str]:
        """Each is one token, and begins with its only space. So spaces count an answer's tokens."""
        count = self.text["vocab_size"] - len(_BYTES) - len(_CONTROLS)
        spellings = itertools.chain.from_iterable(
            itertools.product(string.ascii_lowercase, repeat=length) for length in range(1, 5)
        )
        return [" " + "".join(letters) for letters in itertools.islice(spellings, count)]

    def write(self, folder: Path) -> Path:
        """All of a checkpoint but its weights."""
        words = [word.replace(" ", "Ġ") for word in self.words()]
        vocabulary = {piece: token_id for token_id, piece in enumerate([*_BYTES, *words])}
        tokenizer = Tokenizer(models.BPE(vocabulary, [(word[:-1], word[-1]) for word in words]))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens(_CONTROLS)
        folder.mkdir()
        tokenizer.save(str(folder / "tokenizer.json"))
        files = {
            "config": self.config,
            "preprocessor_config": self.processor,
            "generation_config": self.sampling,
            "tokenizer_config": {
                "tokenizer_class": "PreTrainedTokenizerFast",
                "chat_template": self.template,
                "eos_token": "<|im_end|>",
            },
        }
        for name, contents in files.items():
            (folder / f"{name}.json").write_text(json.dumps(contents))
        return folder

    def tiny(self) -> "DummyModel":
        """The same design and heads, small enough for any CPU."""
        text = self.text | {
            "vocab_size": 8192,
            "hidden_size": 128,
            "intermediate_size": 64,
            "num_hidden_layers": self.text.get("full_attention_interval", 1),
            "num_attention_heads": 1,
            "num_key_value_heads": 1,
            "max_position_embeddings": 16384,
        }
        vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1}
        config = text
        if "text_config" in self.config:
            heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
            config = self.config | {"text_config": text | heads}
        config |= {"vision_config": vision | {"out_hidden_size": 128}}
        return replace(self, name=f"a tiny {self.name}", config=config)

    def _head_size(self) -> int:
        text = self.text
        return int(text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"])

    def _layer_weights(self) -> int:
        text = self.text
        if "linear_num_value_heads" in text:
            shapes = PublishedModel({}, qwen3_5_text(text)).shapes()
            return sum(math.prod(shape) for name, shape in shapes.items() if "proj" in name)
        heads = text["num_attention_heads"] + text["num_key_value_heads"]
        widths = 2 * heads * self._head_size() + 3 * text["intermediate_size"]
        return int(text["num_hidden_layers"] * text["hidden_size"] * widths)


MODELS = {
    "qwen2.5-vl": DummyModel(
        "Qwen2.5-VL-7B",
        QWEN2_5_VL_7B.config,
        {"min_pixels": 3136, "max_pixels": 12845056},
        QWEN_TEMPLATE,
        {"temperature": 1e-6, "repetition_penalty": 1.05},
    ),
    # These shapes are the defaults of transformers' Qwen3_5Config.
    "qwen3.5": DummyModel(
        "Qwen3.5-9B",
        QWEN3_5_0_8B.config
        | {
            "tie_word_embeddings": False,
            "text_config": QWEN3_5_0_8B.config["text_config"]
            | {
                "hidden_size": 4096,
                "intermediate_size": 12288,
                "num_hidden_layers": 32,
                "num_attention_heads": 16,
                "num_key_value_heads": 4,
                "linear_num_value_heads": 32,
            },
            "vision_config": {
                "depth": 27,
                "hidden_size": 1152,
                "intermediate_size": 4304,
                "num_heads": 16,
                "out_hidden_size": 4096,
            },
        },
        QWEN3_5_0_8B.processor,
        QWEN3_5_TEMPLATE,
        {"temperature": 1.0, "top_k": 20, "top_p": 0.95},
    ),
}
