"""Faults for a service, which a test turns on and off by writing a word to the file in FAULT."""

import asyncio
import os
import tempfile
import time
from pathlib import Path

from tectum.decode.runner.model_runner import ModelRunner
from tectum.decode.sampling.grammars import GrammarCompiler
from tectum.gateway.generation.decode_stream import DecodeStream
from tectum.models.towers.qwen.tower import QwenVlTower
from tectum.protocol import wire

# A prompt with this token kills decode as soon as it is read.
POISON = 7


def fault():
    return Path(os.environ["FAULT"]).read_text()


def set_fault(file, name):
    """In one move, so that a reader never finds the file empty."""
    with tempfile.NamedTemporaryFile("w", dir=file.parent, delete=False) as new:
        new.write(name)
    Path(new.name).replace(file)


def with_faults(method):
    def wrapped(self, *work):
        while fault() == "wedge":
            time.sleep(0.01)
        if fault() == "wedge the next":
            set_fault(Path(os.environ["FAULT"]), "wedge")
        if fault() == "raise":
            raise RuntimeError("a broken step")
        if (slow := fault()).startswith("slow"):  # Read once: the test may clear it meanwhile.
            time.sleep(float(slow.split()[1]))
        return method(self, *work)

    return wrapped


def compile_slowly(self, grammar, compile=GrammarCompiler._compile):
    while fault() == "grammar":
        time.sleep(0.01)
    return compile(self, grammar)


def read_or_die(message, *limits, read=wire.plan_from_wire):
    plan = read(message, *limits)
    if fault() == "poison" and POISON in plan.token_ids:
        os._exit(1)
    return plan


def encode_fatally(self, units, encode=QwenVlTower.encode):
    while fault() == "pixels wedge":
        time.sleep(0.01)
    if fault() == "pixels kill":
        os._exit(1)
    return encode(self, units)


async def run_while_busy(self, receive, run=DecodeStream.run):
    """A gateway under load hears of a pod's death before it has read the pod's last messages."""

    async def keep_busy():
        while fault() == "poison":
            time.sleep(0.05)  # noqa: ASYNC251
            await asyncio.sleep(0)

    load = asyncio.create_task(keep_busy())
    try:
        await run(self, receive)
    finally:
        load.cancel()


def patch():
    ModelRunner.execute_model = with_faults(ModelRunner.execute_model)
    QwenVlTower.encode = with_faults(encode_fatally)
    GrammarCompiler._compile = compile_slowly
    wire.plan_from_wire = read_or_die
    DecodeStream.run = run_while_busy
