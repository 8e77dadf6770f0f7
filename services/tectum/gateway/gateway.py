"""What both APIs call: turns a validated request into a generation, or refuses it."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from tectum.gateway.admission import Admission
from tectum.gateway.choices import ChoiceReader
from tectum.gateway.detokenizer import Speller
from tectum.gateway.fleet import DecodePod, Fleet, pick_decoder
from tectum.gateway.generation import Generation
from tectum.gateway.grammar import build_grammar
from tectum.gateway.media.sources import CountBytes, SourceFetcher
from tectum.gateway.prompts import Prompt, Prompter
from tectum.gateway.request import Conversation, GenerationRequest, ToolUse
from tectum.gateway.sampling import SamplingPolicy
from tectum.gateway.tools.formats import pick_format
from tectum.gateway.uploads import Uploads
from tectum.protocol.limits import check_unit_fits
from tectum.protocol.plan import Plan
from tectum.protocol.sampling import Sampling
from tectum.runtime.errors import InvalidRequest, NotFound, RequestError, Unavailable, quoted
from tectum.runtime.settings import Settings

T = TypeVar("T")


@dataclass(frozen=True)
class ServedModel:
    name: str
    max_model_len: int
    parent: str | None = None  # Of an adapter.


class Gateway:
    def __init__(
        self, settings: Settings, prompter: Prompter, policy: SamplingPolicy, fleet: Fleet
    ) -> None:
        self.model_names = settings.served_model_name or (settings.model,)
        self.tokenizer = prompter.tokenizer.raw
        self.speller = Speller(self.tokenizer)
        self.admission = Admission(
            settings, lambda: sum(pod.limits.seq_slots for pod in fleet.decoders.up())
        )
        self.uploads = Uploads(fleet.encoders)
        self.endings: Counter[str] = Counter()
        self._settings = settings
        self._prompter = prompter
        self._policy = policy
        self._fleet = fleet
        self._fetcher = SourceFetcher(settings, self.uploads.get)
        self._tool_format = pick_format(
            settings.tool_call_parser, prompter.template.tool_instructions
        )

    @property
    def models(self) -> list[ServedModel]:
        pods = self._fleet.decoders.up()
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

    @contextmanager
    def call(self) -> Iterator[CountBytes]:
        """Admit one API call, and count how it ends. The function counts its bytes."""
        ending = "OK"
        try:
            with self.admission.hold() as count_bytes:
                yield count_bytes
        except BaseException as error:
            ending = "CANCELLED" if isinstance(error, asyncio.CancelledError) else "INTERNAL"
            ending = error.code if isinstance(error, RequestError) else ending
            raise
        finally:
            self.endings[ending] += 1

    async def with_client(self, exchange: Awaitable[T]) -> T:
        """Read from the client or write to it, waiting no longer than for anything else."""
        max_wait = self._settings.max_wait
        try:
            async with asyncio.timeout(max_wait):
                return await exchange
        except TimeoutError:
            raise Unavailable(
                f"the request made no progress for {max_wait:g} s (--max-wait), waiting on "
                "client: the client stopped sending or reading"
            ) from None

    async def tokenize(self, request: GenerationRequest, count_bytes: CountBytes) -> list[int]:
        """Also for a prompt that is too long to answer, which is what callers want to find out."""
        pod = max(await self._decoders_for(request.options.model), key=_capacity)
        limits = pod.limits
        if not request.prompt.media:  # Videos are fitted to the real context.
            limits = replace(limits, max_model_len=max(limits.max_model_len, 2**16))
        prompt = await self._prompter.prompt(
            request, limits, pod.identity, self._fetcher, count_bytes
        )
        return list(prompt.plan.token_ids.tolist())

    async def detokenize(self, model: str, token_ids: Sequence[int]) -> str:
        self.model_named(model)
        self._prompter.check_token_ids(
            token_ids, self._prompter.spec.decoder.input_vocab_size, "tokens"
        )
        decode = partial(self.tokenizer.decode_batch, [list(token_ids)], skip_special_tokens=False)
        return str((await asyncio.to_thread(decode))[0])

    async def prepare(self, request: GenerationRequest, count_bytes: CountBytes) -> Generation:
        options, chat = (
            request.options,
            request.prompt if isinstance(request.prompt, Conversation) else None,
        )
        tool_use = chat.tool_use if chat else ToolUse()
        grammar = build_grammar(
            options.structured_outputs, tool_use, self._tool_format, self.tokenizer
        )
        self._policy.check(options, grammar)

        roomiest = max(await self._decoders_for(options.model), key=_capacity)
        identity, limits = roomiest.identity, roomiest.limits
        prompt = await self._prompter.prompt(request, limits, identity, self._fetcher, count_bytes)
        prompt = self._with_adapter(prompt, options.model)
        plan = prompt.plan
        sampling = self._policy.sampling(options, grammar, plan, limits)
        limits.check(plan, sampling)
        if plan.units:
            smallest = min(p.cache_bytes for p in await self._fleet.encoders.wait_for_up(identity))
            for unit in plan.units:
                check_unit_fits(unit, smallest, "--encoder-cache-bytes")

        able = [pod for pod in self._fleet.decoders.up(identity) if _admits(pod, plan, sampling)]
        pod = pick_decoder(able or [roomiest], plan)
        continues = not chat or chat.continue_final_message
        readers = [
            ChoiceReader(
                self.speller, options, tool_use, self._tool_format, continues_text=continues
            )
            for _ in range(sampling.n)
        ]
        return Generation(prompt, sampling, options.priority, readers, pod, self._fleet.encoders)

    async def _decoders_for(self, name: str) -> list[DecodePod]:
        if name and name not in self.model_names:  # Only pods know all the adapters.
            await self._fleet.decoders.wait_for_up()
        model = self.model_named(name)
        pods = await self._fleet.decoders.wait_for_up()
        if not (able := [pod for pod in pods if not model.parent or name in pod.adapters]):
            raise Unavailable(f"no decode pod has loaded the adapter {name!r} (--lora-modules)")
        return able

    def _with_adapter(self, prompt: Prompt, name: str) -> Prompt:
        adapter = "" if name in self.model_names else name
        return replace(prompt, plan=replace(prompt.plan, adapter=adapter))


def _capacity(pod: DecodePod) -> tuple[int, int]:
    return pod.limits.max_model_len, pod.limits.num_blocks * pod.limits.block_size


def _admits(pod: DecodePod, plan: Plan, sampling: Sampling) -> bool:
    try:
        pod.limits.check(plan, sampling)
    except InvalidRequest:
        return False
    return not plan.adapter or plan.adapter in pod.adapters
