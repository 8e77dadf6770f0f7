"""The part of starting a request whose cost grows with its size.

It shares nothing with the engine, so it is done on other threads, and no step waits for it.
"""

from collections.abc import Mapping

from tectum.decode.engine.request import GrammarMatcher, Request
from tectum.protocol.limits import DecodeLimits
from tectum.protocol.place import Place
from tectum.protocol.plan import Plan
from tectum.protocol.sampling import Sampling
from tectum.runtime.errors import InvalidRequest

Resumed = Mapping[int, list[int]]  # The tokens so far of each choice that another pod began.


def new_request(
    request_id: int,
    plan: Plan,
    sampling: Sampling,
    place: Place,
    limits: DecodeLimits,
    resumed: Resumed | None = None,
) -> Request:
    """Refuses what could not finish on an idle server, and hashes the blocks of the rest."""
    limits.check(plan, sampling)
    request = Request(request_id, plan, sampling, place, limits)
    if resumed:
        _check_resumed(resumed, sampling)
        request.resume(resumed)
    return request


def matchers_for(compiled: GrammarMatcher, resumed: Resumed) -> dict[int, GrammarMatcher]:
    """A matcher for each of a new request's sequences, which has accepted the tokens so far."""
    matchers = {}
    for choice, token_ids in (resumed or {0: []}).items():
        matchers[choice] = compiled.copy()
        for token_id in token_ids:
            matchers[choice].accept(token_id)
    return matchers


def _check_resumed(resumed: Resumed, sampling: Sampling) -> None:
    are_unfinished = all(
        choice < sampling.n and 0 < len(token_ids) < sampling.max_tokens
        for choice, token_ids in resumed.items()
    )
    reads_prompt = sampling.pooling or sampling.prompt_logprobs is not None
    if reads_prompt or sampling.use_beam_search or not are_unfinished:
        raise InvalidRequest("only choices that were begun and not finished can be resumed")
