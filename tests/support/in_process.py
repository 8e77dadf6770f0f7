"""The gateway's plan, the tower and the runner without the services, for whole rows of logits."""

import itertools
from dataclasses import replace

import torch

from tectum.decode.engine.request import Request
from tectum.decode.engine.step import Chunk, CrossChunk
from tectum.decode.engine.step_inputs import runner_input
from tectum.decode.runner.executor import build_executor
from tectum.decode.runner.kv_layout import KvLayout
from tectum.decode.runner.model_runner import ModelRunner
from tectum.models.loading.weights import open_weights
from tectum.protocol.limits import DecodeLimits
from tectum.protocol.place import Place
from tectum.protocol.sampling import Sampling
from tectum.runtime.settings import Settings
from tests.support.prompts import pixels_of, prompt_for

_BLOCK = 16


class InProcess:
    def __init__(self, model, adapters=None, **settings):
        threads = torch.get_num_threads()
        loader, identity = open_weights(model, Settings(**settings))
        for_tower, _ = open_weights(model, Settings(**settings), for_tower=True)
        torch.set_num_threads(threads)
        self.model, self.dtype = model, identity.dtype
        with loader.adapting(adapters or {}, None):
            self.decoder = model.load_decoder(loader)
        self.tower = model.load_tower(for_tower) if model.family.takes_media else None

    def logits(self, case, answer, adapter="", fp8=False):
        """The logits before each token of `answer`, with everything prefilled at once."""
        prompt = prompt_for(
            self.model, case.message, dtype=self.dtype, mm_processor_kwargs=case.processor_kwargs
        )
        layout = KvLayout(self.decoder.spec, self.decoder.backend, _BLOCK, fp8=fp8)
        limits = layout.with_groups(DecodeLimits(1, 1, 1, _BLOCK, 1, 1))
        request = Request(0, replace(prompt.plan, adapter=adapter), Sampling(1), Place(0), limits)
        (sequence,), blocks = request.sequences, itertools.count()
        for token_id in answer[:-1]:
            request.append(sequence, token_id)
        sequence.block_table += itertools.islice(blocks, limits.blocks_for(sequence.length))
        window_blocks = len(sequence.block_table) * limits.sliding_blocks
        sequence.window_table += itertools.islice(blocks, window_blocks)
        sequence.next_state += itertools.islice(blocks, limits.state_blocks)
        for table in request.cross_tables:
            table.blocks += itertools.islice(blocks, table.num_blocks)
        rows = (self.tower.encode([pixels])[0].contiguous() for pixels in pixels_of(prompt))
        embeddings = [bytearray(unit_rows.view(torch.uint8).numpy()) for unit_rows in rows]

        limits = replace(limits, max_model_len=sequence.length, num_blocks=next(blocks))
        executor = build_executor(self.decoder, layout, limits, eager=True)
        runner = ModelRunner(executor)
        for cross in map(CrossChunk, request.cross_tables, request.units, embeddings):
            runner.execute_model([runner_input(request, cross)])
        media = tuple(zip(prompt.plan.spans, embeddings, strict=False))
        chunk = Chunk(sequence, 0, sequence.length, embeddings=media)
        runner.execute_model([runner_input(request, chunk)])
        return executor.compute_logits(list(range(sequence.length))[-len(answer) :])
