import json
import shutil

import pytest

from tests.support.forked import serving_forked


@pytest.fixture(scope="package")
def qwen(tiny, tmp_path_factory):
    """A tiny Qwen3-VL with the tokenizer's habits of Qwen3-VL-Embedding and Qwen3-VL-Reranker.

    It has the words "yes" and "no" as tokens, and ends every text with <|endoftext|>.
    """
    folder = shutil.copytree(tiny("qwen3_vl"), tmp_path_factory.mktemp("search") / "qwen")
    file = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = file["model"]["vocab"]
    for word, unused in (("yes", "~"), ("no", "^")):
        vocabulary[word] = vocabulary.pop(unused)
    (end,) = (token["id"] for token in file["added_tokens"] if token["content"] == "<|endoftext|>")
    text, ending = {"id": "A", "type_id": 0}, {"id": "<|endoftext|>", "type_id": 0}
    file["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [{"Sequence": text}, {"SpecialToken": ending}],
        "pair": [{"Sequence": text}, {"Sequence": text | {"id": "B"}}],
        "special_tokens": {
            ending["id"]: {"id": ending["id"], "ids": [end], "tokens": [ending["id"]]}
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(file))
    return folder


@pytest.fixture(scope="package")
def server(qwen):
    """Its steps are short, so most prompts are cut into chunks."""
    flags = ["--dtype=float32", "--max-model-len=1024", "--max-num-batched-tokens=48"]
    with serving_forked(qwen, *flags, "--max-queued-requests=40") as server:
        yield server
