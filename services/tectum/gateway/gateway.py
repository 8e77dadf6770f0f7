"""What both APIs call: turns a validated request into a generation, or refuses it."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from tectum.gateway.admission import Admission
from tectum.gateway.fleet import DecodePod, Fleet, pick_decoder
from tectum.gateway.generation import Generation
from tectum.gateway.prompts import TextPrompter
from tectum.gateway.request import GenerationRequest, Options
from tectum.protocol.limits import check_unit_fits
from tectum.protocol.plan import Plan
from tectum.protocol.sampling import Sampling
from tectum.runtime.errors import InvalidRequest, NotFound, RequestError, Unavailable, quoted
from tectum.runtime.settings import Settings

T = TypeVar("T")


class Gateway:
    def __init__(self, settings: Settings, prompter: TextPrompter, fleet: Fleet) -> None:
        self.model_name = settings.served_model_name or settings.model
        self.tokenizer = prompter.tokenizer.raw
        self.admission = Admission(
            settings, lambda: sum(pod.limits.seq_slots for pod in fleet.decoders.up())
        )
        self.endings: Counter[str] = Counter()
        self._max_wait = settings.max_wait
        self._prompter = prompter
        self._fleet = fleet

    @property
    def max_model_len(self) -> int:
        return max((pod.limits.max_model_len for pod in self._fleet.decoders.up()), default=0)

    @contextmanager
    def call(self) -> Iterator[Callable[[int], None]]:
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
        try:
            async with asyncio.timeout(self._max_wait):
                return await exchange
        except TimeoutError:
            raise Unavailable(
                f"the request made no progress for {self._max_wait:g} s (--max-wait), waiting on "
                "client: the client stopped sending or reading"
            ) from None

    async def prepare(self, request: GenerationRequest) -> Generation:
        options = request.options
        if options.model not in ("", self.model_name):
            raise NotFound(
                f"the model {quoted(options.model)} is not served here; {self.model_name!r} is"
            )
        if options.use_beam_search and options.stop:
            raise InvalidRequest("stop cannot be used with use_beam_search")

        roomiest = max(await self._fleet.decoders.wait_for_up(), key=_capacity)
        identity = roomiest.identity
        prompt = await self._prompter.prompt(request, roomiest.limits, identity)
        plan = prompt.plan
        max_tokens = options.max_tokens or roomiest.limits.default_max_tokens(plan, options.n)
        sampling = self._sampling(options, max_tokens)
        roomiest.limits.check(plan, sampling)
        if plan.units:
            smallest = min(p.cache_bytes for p in await self._fleet.encoders.wait_for_up(identity))
            for unit in plan.units:
                check_unit_fits(unit, smallest, "--encoder-cache-bytes")

        able = [pod for pod in self._fleet.decoders.up(identity) if _admits(pod, plan, sampling)]
        pod = pick_decoder(able or [roomiest], plan)
        return Generation(request, prompt, sampling, self.tokenizer, pod, self._fleet.encoders)

    def _sampling(self, options: Options, max_tokens: int) -> Sampling:
        stop_token_ids = self._prompter.tokenizer.stop_token_ids
        return Sampling(
            max_tokens=max_tokens,
            n=options.n,
            temperature=options.temperature,
            top_k=max(0, options.top_k),
            top_p=options.top_p,
            seed=secrets.randbits(64) if options.seed is None else options.seed % 2**64,
            top_logprobs=options.logprobs,
            stop_token_ids=frozenset() if options.ignore_eos else stop_token_ids,
            use_beam_search=options.use_beam_search,
            length_penalty=options.length_penalty,
        )


def _capacity(pod: DecodePod) -> tuple[int, int]:
    return pod.limits.max_model_len, pod.limits.num_blocks * pod.limits.block_size


def _admits(pod: DecodePod, plan: Plan, sampling: Sampling) -> bool:
    try:
        pod.limits.check(plan, sampling)
    except InvalidRequest:
        return False
    return True
