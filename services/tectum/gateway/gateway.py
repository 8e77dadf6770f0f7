"""What both APIs call: turns a validated request into a generation, or refuses it."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tectum.gateway.context import RequestContext
from tectum.gateway.fleet.membership import Fleet
from tectum.gateway.fleet.pods import DecodePod
from tectum.gateway.generation.generation import Generation
from tectum.gateway.generation.placement import Placement, affinity_key
from tectum.gateway.media.uploads import Uploads
from tectum.gateway.output.choices import ChoiceProcessor
from tectum.gateway.output.detokenizer import TokenBytes
from tectum.gateway.output.tools.formats import pick_format
from tectum.gateway.prompt.builder import PromptBuilder
from tectum.gateway.prompt.grammar import build_grammar
from tectum.gateway.prompt.prompt import Prompt
from tectum.gateway.prompt.sampling_defaults import SamplingDefaults
from tectum.gateway.prompt.tokenizer import check_token_ids
from tectum.gateway.request import Conversation, GenerationRequest, ToolUse
from tectum.protocol.limits import DecodeLimits, check_unit_fits
from tectum.protocol.plan import Plan
from tectum.runtime import tracing
from tectum.runtime.errors import NotFound, quoted
from tectum.runtime.settings import Settings
from tectum.v1.common_pb2 import ModelIdentity

# `tokenize` takes a text of this many tokens even where the context is shorter.
_MAX_TOKENIZE_TOKENS = 2**16


@dataclass(frozen=True)
class ServedModel:
    name: str
    max_model_len: int
    parent: str | None = None  # For a LoRA adapter, the name of the base model.


class Gateway:
    def __init__(
        self,
        settings: Settings,
        prompt_builder: PromptBuilder,
        sampling_defaults: SamplingDefaults,
        fleet: Fleet,
        uploads: Uploads,
    ) -> None:
        self.model_names = settings.model_names
        self.tokenizer = prompt_builder.tokenizer.backend
        self.token_bytes = TokenBytes(self.tokenizer)
        self.fleet = fleet
        self.uploads = uploads
        self._settings = settings
        self._prompt_builder = prompt_builder
        self._sampling_defaults = sampling_defaults
        self._tool_format = pick_format(
            settings.tool_call_parser, prompt_builder.template.tool_instructions
        )

    @property
    def models(self) -> list[ServedModel]:
        """The base model under each of its names, and then the adapters."""
        pods = self.fleet.decoders.loaded()
        max_model_len = max((pod.limits.max_model_len for pod in pods), default=0)
        on_pods = (name for pod in pods for name in pod.adapters)
        adapters = dict.fromkeys([*self._settings.adapters, *on_pods])  # In order, each once.
        return [
            *(ServedModel(name, max_model_len) for name in self.model_names),
            *(ServedModel(name, max_model_len, parent=self.model_names[0]) for name in adapters),
        ]

    def model_named(self, name: str) -> ServedModel:
        """An empty name means the base model."""
        models = self.models
        for model in models:
            if name in ("", model.name):
                return model
        names = ", ".join(repr(model.name) for model in models)
        raise NotFound(f"the model {quoted(name)} is not served here; these are: {names}")

    async def prepare(self, request: GenerationRequest, context: RequestContext) -> Generation:
        """Everything up to the stream with decode. The cheapest checks come first."""
        options = request.options
        chat = request.prompt if isinstance(request.prompt, Conversation) else None
        adapter = await self._adapter(options.model)
        operation = "chat" if chat else "text_completion"
        context.record_operation(operation, adapter or self.model_names[0])
        tool_use = chat.tool_use if chat else ToolUse()
        grammar = build_grammar(
            options.structured_outputs, tool_use, self._tool_format, self.tokenizer
        )
        self._sampling_defaults.check(options, grammar)
        self._prompt_builder.check(request)

        pod = await self._largest_decoder(adapter, context, has_media=bool(request.prompt.media))
        # These are read once, because a pod that restarts meanwhile can come back with others.
        identity = pod.identity
        limits = pod.limits
        began = time.monotonic()
        prompt = await self._build_prompt(request, limits, identity, context)
        prompt_seconds = time.monotonic() - began
        prompt = replace(prompt, plan=replace(prompt.plan, adapter=adapter))

        sampling = self._sampling_defaults.resolve(options, grammar, prompt.plan, limits)
        context.record_sampling(sampling)
        limits.check(prompt.plan, sampling)
        self._check_units_fit_encoders(prompt.plan, identity)

        placement = Placement(
            prompt,
            sampling,
            identity=identity,
            affinity_key=affinity_key(request.prompt, prompt.plan),
            rollout=self.fleet.rollout,
            context=context,
        )
        continues_text = not chat or chat.continue_final_message
        outputs = [
            ChoiceProcessor(
                self.token_bytes,
                options,
                tool_use,
                self._tool_format,
                continues_text=continues_text,
            )
            for _ in range(sampling.n)
        ]
        return Generation(
            placement,
            outputs,
            priority=options.priority,
            prompt_seconds=prompt_seconds,
            context=context,
            fleet=self.fleet,
            settings=self._settings,
        )

    async def tokenize(self, request: GenerationRequest, context: RequestContext) -> list[int]:
        """Also for a text that is too long to answer, which is what callers want to find out."""
        adapter = await self._adapter(request.options.model)
        # Nothing is encoded, so the decode pod needs no encoder beside it even for media.
        pod = await self._largest_decoder(adapter, context, has_media=False)
        limits = pod.limits
        if not request.prompt.media:  # Videos must be fitted to the real context.
            limits = replace(limits, max_model_len=max(limits.max_model_len, _MAX_TOKENIZE_TOKENS))
        prompt = await self._build_prompt(request, limits, pod.identity, context)
        return list(prompt.plan.token_ids.tolist())

    async def detokenize(self, model: str, token_ids: Sequence[int]) -> str:
        self.model_named(model)  # Refuses a model that is not served.
        check_token_ids(token_ids, self._prompt_builder.spec.decoder.input_vocab_size, "tokens")
        # Only the batch call releases the GIL.
        (text,) = await asyncio.to_thread(
            self.tokenizer.decode_batch, [list(token_ids)], skip_special_tokens=False
        )
        return str(text)

    async def _adapter(self, model: str) -> str:
        """The LoRA adapter that a model name stands for, or an empty string for the base model."""
        if model and model not in self.model_names:  # Only the pods know all the adapters.
            await self.fleet.decoders.wait_for(self.fleet.decoders.loaded)
        return model if self.model_named(model).parent else ""

    async def _largest_decoder(
        self, adapter: str, context: RequestContext, *, has_media: bool
    ) -> DecodePod:
        """The pod that a request is built for and checked against. It may then run on another."""
        with context.waiting("pod"):
            pods = await self.fleet.rollout.decoders_for_new_request(adapter, has_media=has_media)

        def rank(pod: DecodePod) -> tuple[int, int, int]:
            # During a change of weights, old and new pods are equally large, so load decides.
            kv_cache_tokens = pod.limits.num_blocks * pod.limits.block_size
            return pod.limits.max_model_len, kv_cache_tokens, -pod.load

        return max(pods, key=rank)

    async def _build_prompt(
        self,
        request: GenerationRequest,
        limits: DecodeLimits,
        identity: ModelIdentity,
        context: RequestContext,
    ) -> Prompt:
        span_name = "media" if request.prompt.media else "tokenize"
        with context.waiting("media"), tracing.span(span_name):
            return await self._prompt_builder.build(request, limits, identity, context.count_bytes)

    def _check_units_fit_encoders(self, plan: Plan, identity: ModelIdentity) -> None:
        """A unit may be routed to any encoder, so it must fit the smallest one's cache."""
        if encoders := self.fleet.encoders.available(identity):
            smallest = min(encoder.cache_bytes for encoder in encoders)
            for unit in plan.units:
                check_unit_fits(unit, smallest, "--encoder-cache-bytes")
