"""`tectum`, with faults that a test turns on and off by writing a word to the file in FAULT."""

import os
import sys
import time
from pathlib import Path

import torch  # noqa: F401

from tectum.cli.main import main
from tectum.decode.grammars import GrammarCompiler
from tectum.decode.runner import ModelRunner
from tectum.models.qwen_vl.tower import QwenVlTower

PROGRAM = [sys.executable, "-P", __file__]
# A prompt with this token kills decode.
POISON = 7


def fault():
    return Path(os.environ["FAULT"]).read_text()


def with_faults(method):
    def wrapped(self, work):
        while fault() == "wedge":
            time.sleep(0.01)
        if fault() == "raise":
            raise RuntimeError("a broken step")
        if fault() == "poison" and any(POISON in chunk.request.plan.token_ids for chunk in work):
            os._exit(1)
        if fault().startswith("slow"):
            time.sleep(float(fault().split()[1]))
        return method(self, work)

    return wrapped


def compile_slowly(self, grammar, compile=GrammarCompiler._compile):
    while fault() == "grammar":
        time.sleep(0.01)
    return compile(self, grammar)


if __name__ == "__main__":
    ModelRunner.forward = with_faults(ModelRunner.forward)
    QwenVlTower.encode = with_faults(QwenVlTower.encode)
    GrammarCompiler._compile = compile_slowly
    main()
