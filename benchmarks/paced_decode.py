"""`tectum decode` with a model that computes nothing, and takes a fixed time for each step.

Its service, engine and scheduler are the real ones. It needs a checkpoint's config, but no weights.
"""

import itertools
import sys
import time
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from tectum.cli.main import main
from tectum.decode import main as decode
from tectum.decode.engine.config import EngineConfig
from tectum.decode.engine.runner_api import (
    NO_CONTINUATIONS,
    BlockCopy,
    Continuations,
    RunnerInput,
    RunnerOutput,
    StepOutput,
)
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import RegisteredModel
from tectum.protocol.limits import DecodeLimits
from tectum.protocol.sampling import Token
from tectum.runtime.service import Service
from tectum.v1.common_pb2 import ModelIdentity

STEP_SECONDS = 0.012  # About a step of a 7B model on a large GPU.
_LIMITS = DecodeLimits(
    max_model_len=4096,
    max_num_seqs=256,
    max_num_batched_tokens=8192,
    block_size=16,
    num_blocks=2**16,
    window_bytes=2**20,
)


class PacedRunner:
    """It deals out the tokens of a page of the manual, which are as varied as an answer's."""

    has_lm_head = True

    def __init__(self, tokenizer: Tokenizer) -> None:
        text = (Path(__file__).parents[1] / "docs/scheduler.md").read_text()
        self._token_ids = itertools.cycle(tokenizer.encode(text, add_special_tokens=False).ids)
        self._next_step_at = 0.0

    def copy_blocks(self, copy: BlockCopy) -> None:
        pass

    def execute_model(
        self, inputs: list[RunnerInput], continuations: Continuations = NO_CONTINUATIONS
    ) -> StepOutput:
        time.sleep(max(0, self._next_step_at - time.monotonic()))
        self._next_step_at = time.monotonic() + STEP_SECONDS
        outputs = [RunnerOutput((Token(next(self._token_ids)),)) for _ in inputs]
        return StepOutput(outputs, [next(self._token_ids) for _ in continuations.places])


def load(service: Service) -> Any:
    settings = service.settings
    model = RegisteredModel(Checkpoint.of(settings, with_weights=False))
    identity = ModelIdentity(config_digest=model.checkpoint.config_digest(), dtype="bfloat16")
    config = EngineConfig(
        _LIMITS,
        num_swap_blocks=0,
        max_queued_requests=settings.max_queued_requests,
        max_queued_bytes=settings.max_queued_bytes,
        max_wait=settings.max_wait,
    )
    tokenizer = Tokenizer.from_file(str(model.checkpoint.folder / "tokenizer.json"))
    return model, identity, config, PacedRunner(tokenizer)


if __name__ == "__main__":
    decode._load = load
    sys.argv[1:1] = ["decode"]
    main()
