"""The benchmark's parts and options. It imports nothing, so that a part's failure stays its own."""

import argparse
from pathlib import Path

SERVING_PARTS = ("qwen2.5-vl", "qwen3.5")
KERNEL_PARTS = ("attention", "recurrent", "experts", "quantized", "transformers")
_NAMED_LOADS = ("prefill", "photos", "video")


def add_serving_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--loads",
        nargs="+",
        type=_load,
        default=["1", "16", "64", "256", *_NAMED_LOADS],
        metavar="LOAD",
        help=f"numbers of streams, and any of {', '.join(_NAMED_LOADS)}",
    )
    parser.add_argument("--seconds", type=float, default=3, help="how long each load is measured")
    parser.add_argument("--prompt-tokens", type=int, help="in each stream's prompt (default: 512)")
    parser.add_argument("--logs", type=Path, help="a folder in which to keep the services' log")
    parser.add_argument(
        "--smoke", action="store_true", help="only see that it runs: tiny shapes, and no GPU needed"
    )


def _load(word: str) -> str:
    if word not in _NAMED_LOADS and not (word.isdecimal() and int(word)):
        raise argparse.ArgumentTypeError(f"{word!r} is not a number of streams or a load's name")
    return word
