"""From a request's options to the engine's sampling parameters, with the defaults filled in."""

import random
from collections.abc import Set
from typing import Any

from tectum.gateway.prompt.renderer import RenderedRequest
from tectum.gateway.prompt.tokenizer import check_token_ids
from tectum.gateway.request import GenerationOptions, validating
from tectum.models.registry import RegisteredModel
from tectum.protocol.limits import DecodeLimits
from tectum.protocol.plan import Plan
from tectum.protocol.sampling import Sampling
from tectum.runtime.errors import InvalidRequest, StartupError
from tectum.runtime.settings import Settings

_FROM_GENERATION_CONFIG = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
# The options that beam search does not apply, each with the value at which it has no effect.
_UNSUPPORTED_WITH_BEAMS = {
    "stop": [],
    "min_tokens": 0,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "logit_bias": {},
}


class SamplingDefaults:
    def __init__(self, model: RegisteredModel, eos_token_ids: Set[int], settings: Settings) -> None:
        config: dict[str, Any] = {}
        if settings.generation_config == "auto":
            config |= model.checkpoint.read_json("generation_config.json")
        config |= settings.override_generation_config or {}
        self.values = {
            name: config[name] for name in _FROM_GENERATION_CONFIG if config.get(name) is not None
        }
        try:
            with validating("the generation config"):
                validated = GenerationOptions.model_validate(
                    self.values | {"max_tokens": config.get("max_new_tokens")}
                )
        except InvalidRequest as error:
            raise StartupError(f"{error} (--override-generation-config)") from None
        self._max_tokens = validated.max_tokens
        self._vocab_size = model.spec.decoder.vocab_size
        self._eos_token_ids = eos_token_ids
        self._seeds = random.Random(settings.seed)

    def check(self, request: RenderedRequest) -> None:
        """Refuse what can be refused before the prompt is built."""
        options = request.options
        check_token_ids(options.logit_bias.keys(), self._vocab_size, "logit_bias")
        check_token_ids(options.stop_token_ids, self._vocab_size, "stop_token_ids")
        if not options.use_beam_search:
            return
        for name, neutral in _UNSUPPORTED_WITH_BEAMS.items():
            if vars(options)[name] != neutral:
                raise InvalidRequest(f"{name} cannot be used with use_beam_search")
        if request.grammar:
            cause = "structured output" if request.constrains_answer else "thinking_token_budget"
            raise InvalidRequest(f"{cause} cannot be used with use_beam_search")

    def resolve(self, request: RenderedRequest, plan: Plan, limits: DecodeLimits) -> Sampling:
        requested = request.options
        defaults = {
            name: value
            for name, value in self.values.items()
            if name not in requested.model_fields_set
        }
        options = requested.model_copy(update=defaults)
        if options.top_p == 0:  # Only the likeliest token is left, and decode takes no top_p of 0.
            options = options.model_copy(update={"temperature": 0.0, "top_p": 1.0})
        max_tokens = options.max_tokens
        if max_tokens is None:
            max_tokens = limits.default_max_tokens(plan, options.n)
            if self._max_tokens:
                max_tokens = min(max_tokens, self._max_tokens)
        if options.min_tokens > max_tokens:
            raise InvalidRequest(
                f"min_tokens is {options.min_tokens}, over max_tokens of {max_tokens}"
            )
        stop_token_ids = frozenset(options.stop_token_ids)
        # A complete answer can be followed only by the end of the sequence, so that must stop it.
        if request.constrains_answer or not options.ignore_eos:
            stop_token_ids |= self._eos_token_ids
            if request.end_of_calls_id is not None:
                stop_token_ids |= {request.end_of_calls_id}
        return Sampling(
            max_tokens=max(1, max_tokens),  # With 0, one token is sampled and never shown.
            min_tokens=options.min_tokens,
            n=options.n,
            temperature=options.temperature,
            top_k=max(0, options.top_k),  # Both -1 and 0 turn it off.
            top_p=options.top_p,
            min_p=options.min_p,
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
            repetition_penalty=options.repetition_penalty,
            logit_bias=options.logit_bias,
            grammar=request.grammar,
            seed=self._seeds.getrandbits(64) if options.seed is None else options.seed % 2**64,
            top_logprobs=options.logprobs,
            prompt_logprobs=options.prompt_logprobs,
            stop_token_ids=stop_token_ids,
            use_beam_search=options.use_beam_search,
            length_penalty=options.length_penalty,
        )
