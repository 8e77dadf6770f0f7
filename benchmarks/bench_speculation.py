"""What speculative decoding gains and loses on the default model, in one run.

Two servers take turns, one with it and one without. Any arguments, such as `--kernels avx2`, go to
both. Their answers must be identical.
"""

import asyncio
import contextlib
import random
import statistics
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import race
from benchmarks.servers import serving_tectum
from tectum.bench.workloads import Message, user
from tectum.runtime.settings import DEFAULT_MODEL

ROUNDS = 7
PASSAGE = (
    "The ferry leaves the north pier at seven, and reaches the island shortly before nine. "
    "Passengers with bicycles should board first, through the gate beside the ticket office. "
    "Coffee and sandwiches are sold on the upper deck until half an hour before arrival. "
    "In winter the crossing may be cancelled at short notice, when the wind is from the west. "
    "Tickets for a cancelled crossing stay valid for thirty days, and can also be refunded. "
    "Dogs travel free of charge, but must be kept on a lead in every part of the ship."
)
FIELDS = {
    "departure_pier_of_the_morning_ferry": {"enum": ["north", "south"]},
    "departure_hour_of_the_morning_ferry": {"type": "integer", "minimum": 0, "maximum": 23},
    "passengers_with_bicycles_board_first": {"type": "boolean"},
    "deck_on_which_refreshments_are_sold": {"enum": ["upper", "lower"]},
    "days_for_which_a_cancelled_ticket_is_valid": {"type": "integer", "minimum": 0, "maximum": 99},
    "dogs_are_carried_free_of_charge": {"type": "boolean"},
}
SCHEMA = {
    "type": "object",
    "properties": FIELDS,
    "required": list(FIELDS),
    "additionalProperties": False,
}
REQUESTS: dict[str, dict[str, Any]] = {
    "repeat": {
        "messages": [user(f"{PASSAGE}\n\nRepeat the text above, word for word.")],
        "max_tokens": 105,  # After the passage, the model would begin it again.
    },
    "json": {
        "messages": [user(f"{PASSAGE}\n\nGive these facts as JSON.")],
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
    },
}


class RecordingEndpoint(race.ChatEndpoint):
    def __init__(self, http: httpx.AsyncClient) -> None:
        super().__init__(http, DEFAULT_MODEL)
        self.texts: list[str] = []

    async def chat(self, messages: list[Message], tokens: int) -> race.TimedReply:
        reply = await super().chat(messages, tokens)
        self.texts.append(reply.text)
        return reply

    async def complete(self, request: dict[str, Any], **options: Any) -> Any:
        body = {"model": self.model, "temperature": 0, "max_tokens": 160, **request, **options}
        return (await self.http.post("/v1/chat/completions", json=body)).raise_for_status().json()

    async def drafted_and_accepted(self) -> tuple[float, float]:
        families = text_string_to_metric_families((await self.http.get("/metrics")).text)
        values = {sample.name: sample.value for family in families for sample in family.samples}
        name = "tectum_spec_decode_num_{}_tokens_total"
        return values[name.format("draft")], values[name.format("accepted")]


Workload = Callable[[RecordingEndpoint], Awaitable[race.Result]]


async def whole_answer(request: dict[str, Any], server: RecordingEndpoint) -> race.Result:
    """Tokens a second. The prompt is in the prefix cache, so the time is that of the answer."""
    started = time.perf_counter()
    answer = await server.complete(request)
    seconds, usage = time.perf_counter() - started, answer["usage"]
    server.texts.append(answer["choices"][0]["message"]["content"])
    return usage["completion_tokens"] / seconds, usage["prompt_tokens"]


async def compare(
    name: str, workload: Workload, plain: RecordingEndpoint, drafting: RecordingEndpoint
) -> None:
    rates: dict[RecordingEndpoint, list[float]] = {plain: [], drafting: []}
    drafted_before, accepted_before = await drafting.drafted_and_accepted()
    for number in range(ROUNDS):
        for server in (plain, drafting) if number % 2 else (drafting, plain):
            random.seed(f"{name} {number}")  # Both servers get the same new prompts.
            rates[server].append((await workload(server))[0])
    assert sorted(plain.texts) == sorted(drafting.texts), f"the answers of {name} differ"
    drafted, accepted = await drafting.drafted_and_accepted()
    drafted, accepted = drafted - drafted_before, accepted - accepted_before
    ratios = sorted(a / b for a, b in zip(rates[drafting], rates[plain], strict=True))
    share = (
        f"{accepted / drafted:.0%} of {drafted / ROUNDS:.0f} drafted" if drafted else "no drafts"
    )
    print(
        f"{name:10}{statistics.median(rates[plain]):9.1f}{statistics.median(rates[drafting]):9.1f}"
        f"{statistics.median(ratios):8.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})  {share}",
        flush=True,
    )


async def measure(urls: list[str]) -> None:
    async with contextlib.AsyncExitStack() as stack:
        clients = (httpx.AsyncClient(base_url=url, timeout=600, trust_env=False) for url in urls)
        plain, drafting = [RecordingEndpoint(await stack.enter_async_context(c)) for c in clients]
        for name, request in REQUESTS.items():
            expected, ours = [
                (await server.complete(request, logprobs=True, top_logprobs=5))["choices"]
                for server in (plain, drafting)
            ]
            assert ours == expected, f"the tokens or logprobs of {name} differ"
            print(f"The answer of {name}: {ours[0]['message']['content'].strip()}\n")
        print(f"Tokens a second, as the median of {ROUNDS} rounds")
        print(f"{'':10}{'without':>9}{'with':>9}{'ratio':>8}{'':17}accepted, in a round")
        for name, request in REQUESTS.items():
            await compare(name, partial(whole_answer, request), plain, drafting)
        for name in ("decode_1", "decode_16"):
            await compare(name, race.WORKLOADS[name], plain, drafting)


def main() -> None:
    with contextlib.ExitStack() as stack:
        urls = []
        for name in ("without", "with"):
            log = Path(f"build/bench-speculation-{name}.log")
            server = serving_tectum(log, *sys.argv[1:], speculates=name == "with")
            url, _ = stack.enter_context(server)
            urls.append(url)
        asyncio.run(measure(urls))


if __name__ == "__main__":
    main()
