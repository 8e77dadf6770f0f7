"""From a request's options to the engine's settings, with the model's own defaults filled in."""

import random
from typing import Any

from tectum.gateway.prompt.builder import PromptBuilder
from tectum.gateway.request import GenerationOptions, validating
from tectum.models.loading.checkpoint import Checkpoint
from tectum.protocol.limits import DecodeLimits
from tectum.protocol.plan import Plan
from tectum.protocol.sampling import Sampling
from tectum.runtime.errors import InvalidRequest, StartupError
from tectum.runtime.settings import Settings

_FROM_GENERATION_CONFIG = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_NOT_WITH_BEAMS = {
    "stop": [],
    "min_tokens": 0,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "logit_bias": {},
}


class SamplingDefaults:
    def __init__(
        self, checkpoint: Checkpoint, prompt_builder: PromptBuilder, settings: Settings
    ) -> None:
        config = (
            checkpoint.read_json("generation_config.json")
            if settings.generation_config == "auto"
            else {}
        )
        config |= settings.override_generation_config or {}
        self.defaults: dict[str, Any] = {
            n: config[n] for n in _FROM_GENERATION_CONFIG if config.get(n) is not None
        }
        try:
            with validating("the generation config"):
                self._max_tokens = GenerationOptions.model_validate(
                    self.defaults | {"max_tokens": config.get("max_new_tokens")}
                ).max_tokens
        except InvalidRequest as error:
            raise StartupError(f"{error} (--override-generation-config)") from None
        self._prompt_builder = prompt_builder
        self._seeds = random.Random(settings.seed)

    def check(self, options: GenerationOptions, grammar: str) -> None:
        vocab_size = self._prompt_builder.spec.decoder.vocab_size
        self._prompt_builder.check_token_ids([*options.logit_bias], vocab_size, "logit_bias")
        self._prompt_builder.check_token_ids(options.stop_token_ids, vocab_size, "stop_token_ids")
        if options.use_beam_search:
            used = [
                name for name, neutral in _NOT_WITH_BEAMS.items() if vars(options)[name] != neutral
            ]
            for name in [*used, *["structured output"] * bool(grammar)]:
                raise InvalidRequest(f"{name} cannot be used with use_beam_search")

    def sampling(
        self, given: GenerationOptions, grammar: str, plan: Plan, limits: DecodeLimits
    ) -> Sampling:
        unset = {n: value for n, value in self.defaults.items() if n not in given.model_fields_set}
        options = given.model_copy(update=unset)
        max_tokens = options.max_tokens
        if max_tokens is None:
            max_tokens = limits.default_max_tokens(plan, options.n)
            max_tokens = min(max_tokens, self._max_tokens or max_tokens)
        if options.min_tokens > max_tokens:
            raise InvalidRequest(
                f"min_tokens is {options.min_tokens}, over max_tokens of {max_tokens}"
            )
        stop_token_ids = frozenset(options.stop_token_ids)
        if grammar or not options.ignore_eos:  # A finished grammar allows nothing else.
            stop_token_ids |= self._prompt_builder.tokenizer.stop_token_ids
        return Sampling(
            max_tokens=max(1, max_tokens),
            min_tokens=options.min_tokens,
            n=options.n,
            temperature=options.temperature,
            top_k=max(0, options.top_k),
            top_p=options.top_p,
            min_p=options.min_p,
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
            repetition_penalty=options.repetition_penalty,
            logit_bias=options.logit_bias,
            grammar=grammar,
            seed=self._seeds.getrandbits(64) if options.seed is None else options.seed % 2**64,
            top_logprobs=options.logprobs,
            prompt_logprobs=options.prompt_logprobs,
            stop_token_ids=stop_token_ids,
            use_beam_search=options.use_beam_search,
            length_penalty=options.length_penalty,
        )
