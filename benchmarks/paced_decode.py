"""`tectum decode` with a model that computes nothing, and takes a fixed time for each step.

Its service, engine and scheduler are the real ones. It needs a checkpoint's config, but no weights.
"""

import sys
import time
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from tectum.cli.main import main
from tectum.decode import main as decode
from tectum.decode.engine.config import EngineConfig
from tectum.decode.engine.runner_api import BlockCopy, RunnerOutput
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
    """Each answer is a passage of the project's manual, so its tokens are those of real text."""

    has_lm_head = True

    def __init__(self, tokenizer: Tokenizer) -> None:
        text = (Path(__file__).parents[1] / "docs/scheduler.md").read_text()
        token_ids = tokenizer.encode(text, add_special_tokens=False).ids
        self._outputs = [RunnerOutput(tokens=(Token(token_id),)) for token_id in token_ids]
        self._next_step_at = 0.0

    def copy_blocks(self, copy: BlockCopy) -> None:
        pass

    def execute_model(self, inputs: list[Any]) -> list[RunnerOutput]:
        time.sleep(max(0, self._next_step_at - time.monotonic()))
        self._next_step_at = time.monotonic() + STEP_SECONDS
        count = len(self._outputs)
        return [self._outputs[(97 * item.request_id + item.end) % count] for item in inputs]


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
