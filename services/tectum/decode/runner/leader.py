"""Tensor parallelism, as the first rank sees it. It runs the engine, and the others follow it."""

import io
import logging
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from tectum.decode.engine.runner_api import BlockCopy
from tectum.decode.runner.device_tables import TableUpdate
from tectum.decode.runner.executor import Executor
from tectum.models.layers.batch import DecoderBatch
from tectum.models.layers.linear import AdapterRows
from tectum.models.layers.ranks import Ranks
from tectum.runtime.errors import PodLost
from tectum.runtime.settings import Settings

logger = logging.getLogger(__name__)

# It is this long because ranks may finish loading far apart. The watchdog reports a stuck step.
_COLLECTIVE_TIMEOUT = timedelta(hours=2)


def join_ranks(ranks: Ranks, device: torch.device, rendezvous_file: str) -> None:
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # They are on one machine.
        os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
    distributed.init_process_group(
        backend="nccl" if device.type == "cuda" else "gloo",
        init_method=f"file://{rendezvous_file}",
        timeout=_COLLECTIVE_TIMEOUT,
        world_size=ranks.count,
        rank=ranks.rank,
    )


class Followers:
    """Child processes that read calls from their stdin, and exit when it closes."""

    def __init__(self, settings: Settings, report_fault: Callable[[str], None]) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="tectum-ranks-")
        self.rendezvous_file = f"{self._folder.name}/rendezvous"
        self.fault = ""
        self._report_fault = report_fault
        self._have_joined = False
        command = [sys.executable, "-P", "-m", "tectum.decode.runner.follower"]
        self._children = {
            rank: subprocess.Popen(
                [*command, str(rank)], stdin=subprocess.PIPE, start_new_session=True
            )
            for rank in range(1, settings.tensor_parallel_size)
        }
        self.send(settings, self.rendezvous_file)
        for rank in self._children:
            threading.Thread(target=self._watch, args=[rank], daemon=True).start()

    def joined(self) -> None:
        self._have_joined = True
        self._folder.cleanup()

    def send(self, *message: object) -> None:
        """The pipe is private to our own children, so a pickle is safe on it."""
        data = io.BytesIO()
        _Pickler(data).dump(message)
        for child in self._children.values():
            assert child.stdin
            child.stdin.write(data.getbuffer())
            child.stdin.flush()

    def fail(self, fault: str) -> None:
        """Kill the followers. They cannot get back in step, and the first rank may be waiting."""
        self.fault = self.fault or fault
        self._report_fault(self.fault)
        for child in self._children.values():
            child.kill()

    def _watch(self, rank: int) -> None:
        self.fail(f"rank {rank} has exited with status {self._children[rank].wait()}")
        if not self._have_joined:
            # The first rank would wait for it in init_process_group, which cannot be interrupted.
            logger.error("%s", self.fault)
            self._folder.cleanup()
            os._exit(1)


class Leader(Executor):
    """The first rank's executor. It has every other rank make each call too."""

    def __init__(self, own: Executor, followers: Followers) -> None:
        super().__init__(
            own.decoder, own.kv_cache, own.block_tables, own.graphs, own.piecewise_graphs
        )
        self._followers = followers

    def copy_blocks(self, copy: BlockCopy) -> None:
        self._on_all(super().copy_blocks, copy)

    def write_cross_keys(
        self, embeddings: Tensor, slot_mapping: Tensor, adapters: AdapterRows
    ) -> None:
        self._on_all(super().write_cross_keys, embeddings, slot_mapping, adapters)

    def forward(self, batch: DecoderBatch, tables: TableUpdate) -> None:
        self._on_all(super().forward, batch, tables)

    def forward_drafts(self, batch: DecoderBatch, tables: TableUpdate) -> None:
        self._on_all(super().forward_drafts, batch, tables)

    def forward_sampled(self, batch: DecoderBatch, tables: TableUpdate) -> None:
        self._on_all(super().forward_sampled, batch, tables)

    def compute_logits(self, rows: list[int]) -> Tensor:
        logits: Tensor = self._on_all(super().compute_logits, rows)
        return logits

    def _on_all(self, method: Callable[..., Any], *arguments: object) -> Any:
        followers = self._followers
        if not followers.fault:
            try:
                followers.send(method.__name__, *arguments)
                return method(*arguments)
            except Exception as error:
                logger.exception("a step failed, and left the ranks out of step")
                followers.fail(f"a rank has failed with {type(error).__name__}")
        raise PodLost(f"the decode pod is broken: {followers.fault}")


class _Pickler(pickle.Pickler):
    """Pickles a tensor as its bytes. torch's own way is slow, and sends a view's whole storage."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        data = value.flatten().contiguous().view(torch.uint8).numpy() if value.numel() else b""
        return _tensor, (bytearray(data), value.dtype, tuple(value.shape))


def _tensor(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    if not data:  # torch.frombuffer refuses an empty buffer.
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(data, dtype=dtype).view(shape)
