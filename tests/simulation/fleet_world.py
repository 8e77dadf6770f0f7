"""The real gateway's admission, placement and failover, in front of real servicers and engines.

Two gateways fill small queues. Meanwhile pods crash and come back with other rounding, gRPC sheds
calls, a tower hangs, and the weights are replaced. Each request must then have the whole answer of
one set of weights, or an ending that something in the run explains.
"""

import asyncio
import itertools
import logging
import math
import random
import time
from collections import Counter
from dataclasses import dataclass, replace
from types import SimpleNamespace
from unittest import mock

import numpy as np

from tectum.gateway.accounts import Ledger
from tectum.gateway.api.admission import Admission
from tectum.gateway.fleet.membership import Fleet
from tectum.gateway.fleet.rollout import Superseded
from tectum.gateway.generation.generation import Generation
from tectum.gateway.generation.placement import Placement
from tectum.gateway.metrics import GatewayMetrics
from tectum.gateway.output.choices import Delta
from tectum.protocol.plan import Pixels, Plan, Span, Unit, consecutive_positions
from tectum.protocol.sampling import ChoiceToken, Sampling, Token
from tectum.runtime import rpc
from tectum.runtime.errors import InvalidRequest, Overloaded, RequestError
from tectum.runtime.metrics import Metrics
from tectum.runtime.settings import Settings
from tests.simulation import workload
from tests.simulation.fake_model import MEDIA_TOKEN, VOCABULARY, answer_alone, by_choice
from tests.simulation.network import Network
from tests.simulation.pods import (
    CONFIG_DIGEST,
    UNIT_BYTES,
    UNIT_ROWS,
    SimulatedDecoder,
    SimulatedEncoder,
)
from tests.simulation.virtual_time import run_in_virtual_time

MAX_WAIT = 10.0  # Longer than a tower's step, a poll and a repeated Need together.
FAULTS_END = 12.0
FINISH_BY = 2000.0
POLL_SECONDS = 3.1  # By when a gateway knows of a change in a pod.
_METRICS = GatewayMetrics(Metrics())


@dataclass(frozen=True)
class FakePrompt:
    pieces: tuple  # Token ids, and the names of units.
    weights: bytes = b"none"
    text_start = None
    video_frames = unreadable_video_frames = scaled_media = animated_images = ()
    workers_progress_at = 0

    @property
    def plan(self):
        token_ids, spans = [], []
        for piece in self.pieces:
            if isinstance(piece, bytes):
                spans.append(
                    Span(len(token_ids), Unit(piece + self.weights, UNIT_ROWS, UNIT_BYTES))
                )
            token_ids += [MEDIA_TOKEN] * UNIT_ROWS if isinstance(piece, bytes) else [piece]
        ids = np.array(token_ids, np.int32)
        return Plan(ids, consecutive_positions(len(ids)), tuple(spans))

    def for_weights(self, identity):
        return replace(self, weights=identity.weights_digest)

    async def pixels(self, key, place):
        return Pixels(np.frombuffer(key[:4].ljust(6), np.uint8).reshape(1, 1, 2, 3))


class TokensAsDeltas:
    may_stop_early = False

    def plain_text(self, token_ids):
        return None if token_ids[0] % 2 else " ".join(map(str, token_ids))

    def process(self, chosen):
        return Delta(chosen.choice, "", chosen.token, chosen.finish)


class FleetWorld:
    def __init__(self, seed, older_share):
        self.older_share, self.releases = older_share, random.Random(f"releases {seed}")
        self.rng = rng = random.Random(seed)
        self.seen = Counter()
        drafts = random.Random(f"drafts {seed}")
        config = workload.with_speculation(drafts, workload.engine_config(rng))
        limits = replace(config.limits, window_bytes=UNIT_BYTES * rng.choice([1, 2, 10]))
        queued = rng.choice([0, 0, 2, 30])
        self.config = replace(
            config,
            limits=limits,
            max_queued_requests=queued,
            max_queued_bytes=10**6,
            max_wait=MAX_WAIT,
            max_unread_tokens=1024,
        )
        self.cache_config = replace(
            workload.cache_config(rng), capacity=UNIT_BYTES * rng.choice([1, 3, 50]), max_leases=999
        )
        self.settings = Settings(
            max_wait=MAX_WAIT, max_queued_requests=rng.choice([queued, 30]), discovery="kubernetes"
        )
        self.step_seconds, self.tower_seconds = rng.choice([(0.02, 0.1), (0.5, 0.1), (0.05, 5.0)])
        self.network = Network(rng)
        self.addresses = (f"pod {number}" for number in itertools.count())
        self.listing = {"decode": {}, "encoder": {}}
        self.weights = b"old "
        self.all_pods, self.gateways, self.admitted_calls = [], [], set()
        self.kills, self.hang, self.encoder_killed_at = 0, (0.0, 0.0), -math.inf

    async def run(self):
        rng = self.rng
        asyncio.get_running_loop().thread_seconds = self.thread_seconds
        self.gateways = [self.new_gateway() for _ in range(2)]
        for role in ["decode"] * rng.randint(1, 3) + ["encoder"] * rng.randint(1, 2):
            self.start(role, next(self.addresses))
        await asyncio.sleep(1)
        kinds = [self.crash, self.crash, self.crash, self.hang_towers, self.shed_calls]
        faults = [rng.choice(kinds) for _ in range(rng.choice([0, 1, 2, 4]))]
        faults += [self.replace_weights] * (rng.random() < 0.3)
        clients = [self.client] * rng.randint(4, 12)
        async with asyncio.timeout(FINISH_BY):
            await asyncio.gather(*(self.later(action) for action in [*faults, *clients]))
        await asyncio.sleep(0.1)
        self.check_ending()
        return self.seen

    async def later(self, action):
        await asyncio.sleep(self.rng.uniform(0, self.rng.choice([0.1, FAULTS_END])))
        await action()

    def thread_seconds(self, function):
        if function.args[0] is not next:  # It is not a step of a tower.
            return 0.001
        start, end = self.hang
        now = time.monotonic()
        return end - now if start <= now < end else self.rng.uniform(0, self.tower_seconds)

    # The pods, and their faults.

    def new_gateway(self):
        fleet = Fleet(self.settings, CONFIG_DIGEST)

        def seq_slots():
            return sum(pod.limits.seq_slots for pod in fleet.decoders.loaded())

        admission = Admission(Ledger(self.settings, 10**6, seq_slots), _METRICS, lambda: 0)
        return SimpleNamespace(fleet=fleet, admission=admission)

    def start(self, role, address, rounding=""):
        if role == "decode":
            pod = SimulatedDecoder(
                self.settings,
                self.weights,
                rounding,
                self.config,
                self.step_seconds,
                self.admitted_calls,
            )
            if self.releases.random() < self.older_share:
                pod.act_as_an_older_release()
        else:
            pod = SimulatedEncoder(self.settings, self.weights, self.cache_config)
        self.all_pods.append(pod)
        self.network.pods[address] = pod
        self.listing[role][address] = True
        self.publish()

    def publish(self):
        for gateway in self.gateways:
            gateway.fleet.update(self.listing)

    def kill(self, address):
        if pod := self.network.pods.pop(address, None):
            self.kills += 1
            if isinstance(pod, SimulatedEncoder):
                self.encoder_killed_at = time.monotonic()
            pod.kill()
        return pod

    async def crash(self):
        role = self.rng.choice(["decode", "decode", "encoder"])
        address = self.rng.choice(list(self.listing[role]))
        if self.kill(address):
            await asyncio.sleep(self.rng.choice([0.001, 0.001, 2]))
            if address in self.listing[role]:
                self.start(role, address, rounding=self.rng.choice(["", "int8"]))

    async def hang_towers(self):
        if self.hang == (0.0, 0.0):
            self.hang = (time.monotonic(), time.monotonic() + 3 * MAX_WAIT)

    async def shed_calls(self):
        until = time.monotonic() + 2
        self.network.sheds_calls = lambda: time.monotonic() < until and self.rng.random() < 0.5

    async def replace_weights(self):
        old = [(role, address) for role, pods in self.listing.items() for address in pods]
        self.weights = b"new "
        for role in self.rng.sample(["decode", "encoder"], 2):
            self.start(role, next(self.addresses))
            await asyncio.sleep(self.rng.random())
        for role, address in old:
            self.listing[role][address] = False
            if pod := self.network.pods.get(address):
                pod.is_draining = True
        self.publish()
        for role, address in self.rng.sample(old, len(old)):
            await asyncio.sleep(self.rng.random())
            self.kill(address)
            del self.listing[role][address]
            self.publish()

    # The clients.

    def new_request(self):
        rng, limits = self.rng, self.config.limits
        pieces = [rng.randrange(VOCABULARY) for _ in range(rng.randint(1, 4))]
        pieces += [b"u%03d" % rng.randrange(20) for _ in range(rng.choice([0, 0, 1, 4]))]
        prompt = FakePrompt(tuple(pieces))
        n = min(rng.choice([1, 1, 3]), limits.seq_slots)
        max_tokens = min(rng.choice([2, 20]), limits.default_max_tokens(prompt.plan, n))
        style = rng.choice([{}, {}, {}, {"use_beam_search": True}, {"grammar": "grammar"}])
        seed = rng.randrange(3)
        sampling = Sampling(max_tokens, n=n, seed=seed, top_logprobs=None if seed else 0, **style)
        try:
            limits.check(prompt.plan, sampling)
        except InvalidRequest:
            return self.new_request()
        return prompt, sampling

    async def client(self):
        gateway = self.rng.choice(self.gateways)
        requests = [self.new_request() for _ in range(self.rng.choice([1, 1, 1, 2]))]
        patience = self.rng.uniform(0, 3) if self.rng.random() < 0.1 else None
        try:
            with gateway.admission.admit("call", {}) as context:
                context.enter_queue()
                context.account.hold_requests(len(requests))
                async with asyncio.timeout(patience):
                    await asyncio.gather(*(self.ask(gateway, context, *r) for r in requests))
        except TimeoutError:
            self.seen["client left"] += 1
        except RequestError:  # `ask` lets none through, so this is from the gateway's own queue.
            self.seen["refused by a gateway"] += 1

    async def ask(self, gateway, context, prompt, sampling):
        fleet, tokens, error = gateway.fleet, [], None

        def take(deltas):
            for delta in deltas:
                own = [delta.token] if delta.token else map(Token, map(int, delta.text.split()))
                tokens.extend(ChoiceToken(delta.choice, token, delta.finish) for token in own)

        def try_send(deltas):
            can_send = len(tokens) % 5 and not any(delta.finish for delta in deltas)
            if can_send:
                take(deltas)
            return can_send

        try:
            has_media = bool(prompt.plan.units)
            pod, *_ = await fleet.rollout.decoders_for_new_request("", has_media=has_media)
            placement = Placement(
                prompt.for_weights(pod.identity),
                sampling,
                identity=pod.identity,
                affinity_key=repr(prompt).encode(),
                rollout=fleet.rollout,
                context=context,
            )
            outputs = [TokensAsDeltas()] * sampling.n
            async with Generation(
                placement,
                outputs,
                streams=self.rng.random() < 0.7,
                context=context,
                fleet=fleet,
                settings=self.settings,
            ) as generation:
                generation.try_send = try_send
                async for deltas in generation:
                    take(deltas)
        except RequestError as ending:
            error = ending
        variant = self.check_answer(prompt, sampling, tokens, is_whole=error is None)
        self.check_ending_of(context, error, variant if tokens else None)

    # The invariants.

    def check_answer(self, prompt, sampling, tokens, *, is_whole):
        """Returns the variant of the weights that gave all of these tokens."""
        got = _on_the_wire(by_choice(tokens), sampling)
        for weights, rounding in itertools.product([b"old ", b"new "], ["", "int8"]):
            variant = weights.decode() + rounding
            plan = replace(replace(prompt, weights=weights).plan, adapter=variant)
            expected = _on_the_wire(answer_alone(plan, sampling, self.config.limits), sampling)
            if not is_whole:
                expected = {choice: expected[choice][: len(got[choice])] for choice in got}
            if got == expected:
                return variant
        raise AssertionError("wrong tokens: no one set of weights gives them")

    def check_ending_of(self, context, error, variant):
        now, message = time.monotonic(), str(error)
        if error is None:
            has_waited = now > context.place.arrival + 2 * MAX_WAIT
            ending = "finished after outlasting --max-wait" if has_waited else "finished in a fleet"
        elif isinstance(error, Overloaded):
            ending = "refused by every pod"
            assert context.id not in self.admitted_calls, f"admitted work was lost: {message}"
        elif "(--max-wait)" in message:
            ending = "ended by a hung tower"
            start, end = self.hang
            has_hung = start < now < end + self.tower_seconds + POLL_SECONDS
            # A slow unit that a crash makes start again takes longer than --max-wait in all.
            began_again = self.tower_seconds > 1 and now < self.encoder_killed_at + MAX_WAIT
            assert has_hung or began_again, f"nothing was stuck, and yet {message}"
        elif "(--max-failovers)" in message:
            ending = "lost too many pods"
            assert self.kills > self.settings.max_failovers, message
        elif isinstance(error, Superseded):
            ending = "its weights have gone"
            assert variant, message
            assert not variant.startswith(self.weights.decode()), message
        else:
            ending = "its weights have gone"
            assert "the weights that this answer began with" in message, message
            pods = [
                self.network.pods.get(a) for a, ready in self.listing["decode"].items() if ready
            ]
            known = [pod for pod in pods if pod and pod.started_at < now - POLL_SECONDS]
            assert variant not in [pod.variant for pod in known], (
                f"admitted work was lost: {message}"
            )
        self.seen[ending] += 1

    def check_ending(self):
        for pod in self.all_pods:
            if pod.errors:
                raise pod.errors[0]
        for pod in self.network.pods.values():
            if isinstance(pod, SimulatedDecoder):
                assert (pod.engine.live_count, pod.engine.kv.pool.in_use) == (0, 0), "decode leaked"
            else:
                pod.servicer.cache.check()
                assert pod.servicer.cache.lease_count == 0, "the encoder leaked"
        for gateway in self.gateways:
            ledger = gateway.admission.ledger
            held = (ledger.requests.used, ledger.bytes.used, gateway.fleet.backlog.seconds)
            assert held == (0, 0, 0), "a gateway leaked"


def _on_the_wire(answer, sampling):
    """Logprobs travel as float32, and need to only if they were asked for."""

    def logprob(token):
        return 0.0 if sampling.top_logprobs is None else float(np.float32(token.logprob))

    return {
        choice: [replace(t, token=Token(t.token.id, logprob(t.token))) for t in tokens]
        for choice, tokens in answer.items()
    }


def simulate_fleet(seed, older_share=0.25):
    """Run one seed, and return a count of what happened in it.

    `older_share` of the decode pods take a stream for each request, as those of 014fd86 do.
    """
    world = FleetWorld(seed, older_share)
    failovers_before = _METRICS.failovers
    logging.disable(logging.WARNING)  # Every lost pod would be logged.
    try:
        with mock.patch.object(rpc, "internal_channel", world.network.channel):
            seen = run_in_virtual_time(world.run())
    except Exception as error:
        error.add_note(f"Seed {seed} failed. Replay it with: make soak FIRST_SEED={seed} SEEDS=1")
        raise
    finally:
        logging.disable(logging.NOTSET)
    return seen + Counter(failover=_METRICS.failovers - failovers_before)
