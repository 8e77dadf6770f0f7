"""The JSON of --speculative-config: vLLM's keys, their limits and their defaults."""

import json
from collections.abc import Mapping
from typing import Annotated

from pydantic import BeforeValidator

_DEFAULT_METHOD_ON_A_CPU, _DEFAULT_METHOD_ON_A_GPU = "ngram", "none"
_DEFAULT_NUMBERS = {"num_speculative_tokens": 5, "prompt_lookup_min": 2, "prompt_lookup_max": 4}
_LARGEST_NUMBER = 32
# Each family's multi-token prediction has a name too, which ends in `_mtp`.
_OTHER_METHODS = (
    "dflash",
    "draft_model",
    "eagle",
    "eagle3",
    "medusa",
    "mlp_speculator",
    "mtp",
    "ngram_gpu",
    "suffix",
)

Options = Mapping[str, object]


def speculative_numbers(options: Options | None, *, on_gpu: bool) -> dict[str, int] | None:
    """The three numbers by their keys, or None if speculation is off."""
    if options is None:
        options = {"method": _DEFAULT_METHOD_ON_A_GPU if on_gpu else _DEFAULT_METHOD_ON_A_CPU}
    if options.get("method") == "none":
        return None
    given = {k: n for k, n in options.items() if k in _DEFAULT_NUMBERS and isinstance(n, int)}
    numbers = _DEFAULT_NUMBERS | given
    shortest, longest = numbers["prompt_lookup_min"], numbers["prompt_lookup_max"]
    if shortest > longest:  # Only one of them was given, and the other's default gives way.
        either = given.get("prompt_lookup_min", longest)
        numbers |= {"prompt_lookup_min": either, "prompt_lookup_max": either}
    return numbers


def speculative_notices(options: Options | None) -> list[str]:
    """What was asked for, and is not done."""
    if options is None or options.get("method") == "none":
        return []
    notices = []
    has_draft_model = options.get("model") not in (None, "ngram", "[ngram]")
    method = options.get("method") or ("draft_model" if has_draft_model else "ngram")
    if method != "ngram":
        notices.append(
            f"--speculative-config: the method {method} is not supported, so ngram is used instead"
        )
    if unread := sorted(options.keys() - {"method", *_DEFAULT_NUMBERS}):
        notices.append(f"--speculative-config: these keys have no effect: {', '.join(unread)}")
    return notices


def _checked_options(text: str) -> Options:
    try:
        options = json.loads(text)
    except ValueError:
        options = None
    if not isinstance(options, dict):
        raise ValueError('expected a JSON object such as {"method": "ngram"} or {"method": "none"}')
    method = options.get("method")
    if method not in (None, "ngram", "none", *_OTHER_METHODS) and not str(method).endswith("_mtp"):
        raise ValueError(f"method is {json.dumps(method)}, but must be ngram or none")
    for key in _DEFAULT_NUMBERS:
        number = options.get(key)
        if number is not None and not (type(number) is int and 1 <= number <= _LARGEST_NUMBER):
            raise ValueError(
                f"{key} is {json.dumps(number)}, but must be a whole number from 1 to "
                f"{_LARGEST_NUMBER}"
            )
    shortest, longest = options.get("prompt_lookup_min"), options.get("prompt_lookup_max")
    if shortest and longest and shortest > longest:
        raise ValueError(f"prompt_lookup_min is {shortest}, over prompt_lookup_max of {longest}")
    return options


SpeculativeOptions = Annotated[dict[str, object], BeforeValidator(_checked_options), "JSON"]
