"""What both APIs call: turns a validated request into a generation, or refuses it."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from tectum.gateway.api.calls import Call, Calls
from tectum.gateway.api.status import gather_status
from tectum.gateway.fleet import routing
from tectum.gateway.fleet.membership import Fleet
from tectum.gateway.fleet.placement import Placement
from tectum.gateway.fleet.pods import DecodePod
from tectum.gateway.generation.generation import Generation, Job
from tectum.gateway.media.sources import SourceFetcher
from tectum.gateway.media.uploads import Uploads
from tectum.gateway.output.choices import OutputProcessor
from tectum.gateway.output.detokenizer import TokenBytes
from tectum.gateway.output.tools.formats import pick_format
from tectum.gateway.prompt.builder import Prompt, PromptBuilder
from tectum.gateway.prompt.grammar import build_grammar
from tectum.gateway.prompt.sampling_defaults import SamplingDefaults
from tectum.gateway.request import Conversation, GenerationRequest, ToolUse
from tectum.protocol.limits import DecodeLimits, check_unit_fits
from tectum.runtime import tracing
from tectum.runtime.addresses import join_address
from tectum.runtime.errors import NotFound, quoted
from tectum.runtime.settings import Settings
from tectum.v1.common_pb2 import ModelIdentity
from tectum.v1.inference_pb2 import PodStatus

_LONGEST_TOKENIZED = 2**16  # Unless the context is longer.


@dataclass(frozen=True)
class ServedModel:
    name: str
    max_model_len: int
    parent: str | None = None  # Of an adapter.


class Gateway:
    def __init__(
        self,
        settings: Settings,
        prompt_builder: PromptBuilder,
        policy: SamplingDefaults,
        fleet: Fleet,
        calls: Calls,
    ) -> None:
        self.model_names = settings.model_names
        self.tokenizer = prompt_builder.tokenizer.backend
        self.token_bytes = TokenBytes(self.tokenizer)
        self.calls = calls
        self.uploads = Uploads(fleet)
        self._settings = settings
        self._prompt_builder = prompt_builder
        self._policy = policy
        self._fleet = fleet
        self._fetcher = SourceFetcher(settings, self.uploads.get)
        self._tool_format = pick_format(
            settings.tool_call_parser, prompt_builder.template.tool_instructions
        )

    @property
    def models(self) -> list[ServedModel]:
        pods = self._fleet.decoders.loaded()
        length = max((pod.limits.max_model_len for pod in pods), default=0)
        loaded = (name for pod in pods for name in pod.adapters)
        adapters = dict.fromkeys([*self._settings.adapters, *loaded])
        return [
            *(ServedModel(name, length) for name in self.model_names),
            *(ServedModel(name, length, self.model_names[0]) for name in adapters),
        ]

    def model_named(self, name: str) -> ServedModel:
        models = self.models
        for model in models:
            if name in ("", model.name):
                return model
        names = ", ".join(repr(model.name) for model in models)
        raise NotFound(f"the model {quoted(name)} is not served here; these are: {names}")

    async def status(self) -> list[PodStatus]:
        address = join_address(self._settings.host, self._settings.grpc_port)
        return await gather_status(address, self.calls, self._fleet)

    async def tokenize(self, request: GenerationRequest, call: Call) -> list[int]:
        """Also for a prompt that is too long to answer, which is what callers want to find out."""
        pod = await self._roomiest(await self._adapter(request), call, with_encoder=False)
        limits = pod.limits
        if not request.prompt.media:  # Videos are fitted to the real context.
            limits = replace(limits, max_model_len=max(limits.max_model_len, _LONGEST_TOKENIZED))
        return list(
            (await self._prompt(request, limits, pod.identity, call)).plan.token_ids.tolist()
        )

    async def detokenize(self, model: str, token_ids: Sequence[int]) -> str:
        self.model_named(model)
        self._prompt_builder.check_token_ids(
            token_ids, self._prompt_builder.spec.decoder.input_vocab_size, "tokens"
        )
        decode = partial(self.tokenizer.decode_batch, [list(token_ids)], skip_special_tokens=False)
        return str((await asyncio.to_thread(decode))[0])

    async def prepare(self, request: GenerationRequest, call: Call) -> Generation:
        options = request.options
        chat = request.prompt if isinstance(request.prompt, Conversation) else None
        adapter = await self._adapter(request)
        call.describe("chat" if chat else "text_completion", adapter or self.model_names[0])
        tool_use = chat.tool_use if chat else ToolUse()
        grammar = build_grammar(
            options.structured_outputs, tool_use, self._tool_format, self.tokenizer
        )
        self._policy.check(options, grammar)
        self._prompt_builder.check(request)

        pod = await self._roomiest(adapter, call, with_encoder=bool(request.prompt.media))
        identity, limits, began = pod.identity, pod.limits, time.monotonic()
        prompt = await self._prompt(request, limits, identity, call)
        media_seconds = time.monotonic() - began
        plan = replace(prompt.plan, adapter=adapter)
        sampling = self._policy.sampling(options, grammar, plan, limits)
        call.describe_sampling(sampling)
        limits.check(plan, sampling)
        if encoders := self._fleet.encoders.available(identity):
            smallest = min(encoder.cache_bytes for encoder in encoders)
            for unit in plan.units:
                check_unit_fits(unit, smallest, "--encoder-cache-bytes")

        key = routing.affinity_key(request.prompt, plan)
        prompt = replace(prompt, plan=plan)
        placement = Placement(prompt, sampling, identity, key, self._fleet, call)
        job = Job(placement, options.priority, media_seconds)
        continues = not chat or chat.continue_final_message
        readers = [
            OutputProcessor(
                self.token_bytes, options, tool_use, self._tool_format, continues_text=continues
            )
            for _ in range(sampling.n)
        ]
        return Generation(job, readers, call, self._fleet, self._settings)

    async def _adapter(self, request: GenerationRequest) -> str:
        name, decoders = request.options.model, self._fleet.decoders
        if name and name not in self.model_names:  # Only pods know all the adapters.
            await self._fleet.wait_for(decoders, decoders.loaded)
        return name if self.model_named(name).parent else ""

    async def _roomiest(self, adapter: str, call: Call, *, with_encoder: bool) -> DecodePod:
        with call.waiting("pod"):
            pods = await self._fleet.decoders_for(adapter, with_encoder=with_encoder)
        # While weights are being changed, old and new pods tie, and then load decides.
        return max(
            pods,
            key=lambda p: (
                p.limits.max_model_len,
                p.limits.num_blocks * p.limits.block_size,
                -p.load,
            ),
        )

    async def _prompt(
        self, request: GenerationRequest, limits: DecodeLimits, identity: ModelIdentity, call: Call
    ) -> Prompt:
        with call.waiting("media"), tracing.span("media" if request.prompt.media else "tokenize"):
            return await self._prompt_builder.prompt(
                request, limits, identity, self._fetcher, call.count_bytes
            )
