"""Time an OpenVINO export on those of race.py's workloads that a library can run.

This runs in OpenVINO's own environment, and so imports nothing of Tectum's. The times include
preprocessing, as a server's do.
"""

import argparse
import io
import json
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from optimum.intel import OVModelForVisualCausalLM
from PIL import Image
from transformers import AutoProcessor

WORDS = "river stone market window garden engine letter orange bridge winter table music"
ANSWER_TOKENS = 128


def prose(words: int) -> str:
    return f"Note {random.getrandbits(32)}: " + " ".join(random.choices(WORDS.split(), k=words))


class Library:
    def __init__(self, folder: Path, precision: str, threads: str) -> None:
        config = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
        self._model = OVModelForVisualCausalLM.from_pretrained(folder, ov_config=config)
        self._processor = AutoProcessor.from_pretrained(folder, padding_side="left")

    def seconds(self, texts: list[str], tokens: int, jpeg: io.BytesIO | None = None) -> float:
        began = time.perf_counter()
        media = [{"type": "image"}] if jpeg else []
        chats = [
            [{"role": "user", "content": [*media, {"type": "text", "text": t}]}] for t in texts
        ]
        prompts = self._processor.apply_chat_template(chats, add_generation_prompt=True)
        images = [[Image.open(jpeg)]] if jpeg else None
        inputs = self._processor(text=prompts, images=images, padding=True, return_tensors="pt")
        self._model.generate(
            **inputs, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False
        )
        return time.perf_counter() - began

    def photo(self) -> float:
        coarse = np.random.default_rng().integers(0, 256, (24, 32, 3), dtype=np.uint8)
        jpeg = io.BytesIO()
        photo = Image.fromarray(coarse).resize((2048, 1536), Image.Resampling.BICUBIC)
        photo.save(jpeg, "JPEG", quality=90)
        return self.seconds(["Describe it."], 1, jpeg)

    def prefill(self) -> float:
        return self.seconds([prose(2000)], 1)

    def decode(self, streams: int) -> float:
        stories = [f"{prose(8)}. Write a long story about these things." for _ in range(streams)]
        return streams * ANSWER_TOKENS / self.seconds(stories, ANSWER_TOKENS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--precision", required=True)
    parser.add_argument("--threads", required=True)
    parser.add_argument("--runs", type=int, required=True)
    arguments = parser.parse_args()
    library = Library(arguments.folder, arguments.precision, arguments.threads)
    workloads: dict[str, Callable[[], float]] = {
        "photo": library.photo,
        "prefill": library.prefill,
        "decode_1": lambda: library.decode(1),
        "decode_16": lambda: library.decode(16),
    }
    figures = {}
    for name in arguments.workloads:
        # It compiles kernels for each new shape, which a server would have done long before.
        _, *values = (workloads[name]() for _ in range(1 + arguments.runs))
        figures[name] = {"median": statistics.median(values), "runs": sorted(values)}
        spread = f"({min(values):.3f} to {max(values):.3f})"
        print(f"{name:12}{statistics.median(values):9.3f} {spread}", flush=True)
    arguments.results.write_text(json.dumps(figures))


if __name__ == "__main__":
    main()
