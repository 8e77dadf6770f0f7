"""The real engine, runner and tower in one process, with nothing but torch and transformers."""

import itertools
import time
from dataclasses import dataclass, field

import numpy as np
import torch

from tectum.decode.engine.config import EngineConfig
from tectum.decode.engine.engine import Engine
from tectum.decode.engine.events import Ended, Need, Tokens
from tectum.decode.engine.preparation import matchers_for, new_request
from tectum.decode.runner.executor import build_executor
from tectum.decode.runner.kv_layout import KvLayout
from tectum.decode.runner.model_runner import ModelRunner
from tectum.models.loading.loader import Loader
from tectum.models.loading.tensor_files import TensorFiles
from tectum.models.quantization.methods import method_of
from tectum.protocol.limits import DecodeLimits, blocks_for_states
from tectum.protocol.place import Place
from tectum.protocol.plan import OPEN_END, CrossSpan, Pixels, Plan, Span, Unit
from tectum.protocol.sampling import Sampling

# One unit that each family's tiny tower takes: frames or tiles, height and width.
TINY_UNITS = {
    "smolvlm": (1, 32, 32),
    "qwen2_vl": (2, 56, 84),
    "qwen2_5_vl": (1, 84, 56),
    "qwen3_vl": (2, 64, 96),
    "qwen3_vl_moe": (2, 64, 96),
    "qwen3_5": (2, 64, 96),
    "qwen3_5_moe": (2, 64, 96),
    "glm_ocr": (1, 56, 84),
    "mllama": (1, 56, 112),
    "llava_next_video": (1, 56, 56),
    "gemma3": (1, 32, 32),
    "gemma4": (1, 36, 60),
    "gemma4_e2b": (1, 36, 60),
    "gemma4_moe": (1, 36, 60),
}


@dataclass
class Job:
    sampling: Sampling
    text_tokens: int
    unit_shapes: tuple = ()
    adapter: str = ""
    seed: int = 0
    arrives_at: int = 0  # A step.
    matcher: object = None
    tokens: list = field(default_factory=list, init=False)
    times: list = field(default_factory=list, init=False)


class Forced:
    """A grammar with one sentence. Logprobs are the model's own, so they can then be compared."""

    def __init__(self, token_ids, vocab_size):
        self._token_ids, self._vocab_size = list(token_ids), vocab_size

    def allowed_tokens(self):
        return np.arange(self._vocab_size) == self._token_ids[0]

    def accept(self, _):
        del self._token_ids[0]

    def copy(self):
        return Forced(self._token_ids, self._vocab_size)


class Offline:
    def __init__(self, model, backend, tensors=None, adapters=None, tower=True):
        if tensors is None:
            tensors = TensorFiles(model.checkpoint.weight_files())
        loader = Loader(tensors, backend, method_of(model.checkpoint))
        self.spec, self.backend = model.spec, backend
        self.tower = model.load_tower(loader) if tower and model.family.takes_media else None
        with loader.adapting(adapters or {}, None):
            self.decoder = model.load_decoder(loader)
        self._ids, self._pixels, self._events = itertools.count(), {}, []

    def start(
        self,
        *,
        context=256,
        tokens=512,
        blocks=256,
        swap_blocks=0,
        sequences=16,
        block_size=16,
        eager=False,
        states=16,
        fp8=False,
        speculative=None,
    ):
        """A new engine, with an empty cache. It has `blocks` for every layer, and `states` too."""
        layout = KvLayout(self.spec.decoder, self.backend, block_size, fp8=fp8)
        blocks += blocks * layout.sliding_blocks + blocks_for_states(layout.state_blocks, states)
        limits = DecodeLimits(context, sequences, tokens, block_size, blocks, 2**28)
        limits = layout.with_groups(limits)
        config = EngineConfig(limits, swap_blocks, 64, 2**30, 600, 2, 2**20, speculative)
        self.executor = build_executor(self.decoder, layout, limits, swap_blocks, eager=eager)
        self.engine = Engine(
            config, ModelRunner(self.executor), time.monotonic, self._events.append
        )
        return self

    def plan(self, job):
        """Random text, with random units after its third token."""
        rng, spec = np.random.default_rng(job.seed), self.spec.decoder
        row_bytes = self.spec.embedding_row_bytes(str(self.backend.dtype).removeprefix("torch."))
        spans, start = [], 3
        for shape in job.unit_shapes:
            rows, key = self.tower.rows_for(shape, ()), rng.bytes(32)
            self._pixels[key] = Pixels(rng.integers(256, size=(*shape, 3), dtype=np.uint8))
            spans.append(Span(start, Unit(key, rows, rows * row_bytes)))
            start += 1 if spec.cross_layers else rows
        token_ids = rng.integers(spec.vocab_size, size=job.text_tokens + start - 3, dtype=np.int32)
        axes = np.arange(1, 1 + spec.position_axes, dtype=np.int32)[:, None]
        positions = np.arange(len(token_ids), dtype=np.int32) // axes
        if not spec.cross_layers:
            return Plan(token_ids, positions, tuple(spans), adapter=job.adapter)
        cross = tuple(CrossSpan(s.start, OPEN_END, s.unit.rows // 2, s.unit) for s in spans)
        return Plan(token_ids, positions, (), cross, job.adapter)

    def run(self, jobs):
        """Each job's tokens. Its `times` are those of its arrival, and then of each step."""
        plans, live = [*map(self.plan, jobs)], {}
        for step in itertools.count():
            if not live and step > max(job.arrives_at for job in jobs):
                break
            for job, plan in zip(jobs, plans, strict=True):
                if job.arrives_at == step:
                    live[request_id := next(self._ids)] = job
                    job.tokens, job.times = [], [time.perf_counter()]
                    limits = self.engine.config.limits
                    self.engine.add(
                        new_request(request_id, plan, job.sampling, Place(step), limits)
                    )
                    if job.matcher:
                        self.engine.set_grammar(request_id, matchers_for(job.matcher, {}))
            self.engine.step()
            while self._events:
                self._handle(self._events.pop(0), live)
        return [job.tokens for job in jobs]

    def _handle(self, event, live):
        match event:
            case Need(_, ticket, key):
                with torch.inference_mode():
                    (rows,) = self.tower.encode([self._pixels[key]])
                self.engine.deliver(
                    ticket, bytearray(rows.cpu().contiguous().view(torch.uint8).numpy())
                )
            case Tokens(request_id, tokens):
                live[request_id].tokens += tokens
                live[request_id].times.append(time.perf_counter())
            case Ended(request_id, error):
                if error:
                    raise error
                del live[request_id]
