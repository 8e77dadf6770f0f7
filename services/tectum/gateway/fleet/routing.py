"""Which pod gets what. Gateways agree without talking, because each choice is a pure function."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from tectum.gateway.request import Conversation, RawPrompt
from tectum.protocol.digest import digest
from tectum.protocol.plan import Plan

# Work leaves its owner once the owner has this much more than the least loaded pod.
REQUEST_SLACK, UNIT_SLACK = 4, 16
_RAW_PROMPT_TOKENS = 64


class Routable(Protocol):
    @property
    def address(self) -> str: ...

    @property
    def load(self) -> int: ...


P = TypeVar("P", bound=Routable)


def by_preference(pods: Sequence[P], key: bytes) -> list[P]:
    """Rendezvous hashing: a new pod takes only its own share of the keys."""
    return sorted(pods, key=lambda pod: digest(pod.address.encode(), key))


def pick(pods: Sequence[P], key: bytes, slack: int) -> P:
    """The key's owner, or the next in its order that is not overloaded."""
    loads = [pod.load for pod in pods]
    # The mean keeps one new, empty pod from drawing every key away from a busy fleet.
    limit = max(min(loads) + slack, sum(loads) / len(loads) + 1)
    return next(pod for pod in by_preference(pods, key) if pod.load < limit)


def affinity_key(prompt: Conversation | RawPrompt, plan: Plan) -> bytes:
    """The same for every turn of a conversation, and for every question about one picture.

    A system prompt is left out of it: many conversations share one, and every pod can cache it.
    """
    if plan.units:
        opening = plan.units[0].key
    elif isinstance(prompt, Conversation):
        first = next((m for m in prompt.messages if m.role == "user"), prompt.messages[0])
        opening = repr(first.parts).encode()
    else:
        opening = plan.token_ids[:_RAW_PROMPT_TOKENS].tobytes()
    return digest(plan.cache_salt, plan.adapter.encode(), opening)
