"""A decode rank other than the first. It makes the calls that the first sends it."""

import logging
import os
import pickle
import queue
import sys
import threading
from typing import Any, NoReturn

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import RegisteredModel
from tectum.runtime.errors import StartupError
from tectum.runtime.host import settle_memory
from tectum.runtime.logs import configure_logging

logger = logging.getLogger(__name__)

# The queue stays short: the first rank waits for the others in every step, so it is never more than
# a step ahead.
Messages = queue.SimpleQueue[tuple[Any, ...]]


def follow(rank: int, messages: Messages) -> NoReturn:
    settings, rendezvous_file = messages.get()
    configure_logging(f"decode rank {rank}", settings.log_level, settings.log_format)
    model = RegisteredModel(Checkpoint.of(settings, with_weights=True))
    # torch comes in only now, because transformers must not see it as it reads the config.
    import torch

    from tectum.decode.runner.load import load_rank
    from tectum.models.layers.ranks import Ranks

    ranks = Ranks(rank, settings.tensor_parallel_size)
    executor = load_rank(model, settings, ranks, rendezvous_file).executor
    settle_memory()
    with torch.inference_mode():
        while True:
            method, *arguments = messages.get()
            getattr(executor, method)(*arguments)


def _read(messages: Messages) -> None:
    """Runs in a thread, so that even a rank that is stuck in a step exits when the first does."""
    try:
        while True:
            messages.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


if __name__ == "__main__":
    inbox: Messages = queue.SimpleQueue()
    threading.Thread(target=_read, args=[inbox], daemon=True).start()
    try:
        follow(int(sys.argv[1]), inbox)
    except StartupError as error:
        logger.error("%s", error)
    except Exception:
        logger.exception("the rank has failed")
    os._exit(1)
