"""Pods under kills, suspensions and restarts. `make chaos` runs the first test at length."""

import contextlib
import itertools
import os
import random
import secrets
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tectum import Client, SamplingParams, StructuredOutputsParams, Unavailable, Video
from tests.support import faulty
from tests.support.forked import ForkedServer
from tests.support.media import image_part, picture, user
from tests.support.server import eventually, suspended

REQUESTS, FAULTS = int(os.environ.get("REQUESTS", "48")), int(os.environ.get("FAULTS", "6"))
POD_TIMEOUT = 2


class Cluster(contextlib.ExitStack):
    def __init__(self, model, replicas=2, gateway_flags=(), encoder_flags=(), **options):
        super().__init__()
        self._model, self._options = model, options
        self._flags = {"encoder": encoder_flags, "decode": [f"--pod-timeout={POD_TIMEOUT}"]}
        self.pods = [self._start(role) for role in ("encoder", "decode") * replicas]
        links = [f"--{pod.role}={pod.address}" for pod in self.pods]
        flags = [*links, f"--pod-timeout={POD_TIMEOUT}", *gateway_flags]
        self.gateway = self.enter_context(ForkedServer("gateway", model, *flags, **options))
        self.client = self.enter_context(Client(self.gateway.address, timeout=300))

    def _start(self, role, ports=None):
        # With no time to drain, SIGTERM hands the running streams over.
        flags = ["--drain-seconds=0.1", *self._flags[role]]
        pod = self.enter_context(
            ForkedServer(role, self._model, *flags, ports=ports, **self._options)
        )
        pod.role = role
        return pod

    def heal(self):
        for index, pod in enumerate(self.pods):
            if pod.process.poll() is not None:
                self.pods[index] = self._start(pod.role, (pod.port, pod.grpc_port))
        self.gateway.wait_until_ready()
        eventually(lambda: {pod.state for pod in self.gateway.status()} == {"ready"})

    def wait_until_healthy(self, role, count):
        """A pod's calls break a moment before its probes fail."""
        pods = [pod for pod in self.pods if pod.role == role]
        eventually(lambda: sum(pod.status_of("/healthz") == 200 for pod in pods) == count)

    def busy(self, role):
        loads = {status.address: status.load for status in self.gateway.status()}
        return [pod for pod in self.pods if pod.role == role and loads[pod.address]]


def seeded_request(seed):
    rng = random.Random(seed)
    scenes = [picture(rng.randrange(99), (168, 112)) for _ in range(rng.randint(8, 40))]
    parts = [*rng.choice([[], [scenes[0]], [Video(scenes)], [Video(scenes)]]), f"Question {seed}."]
    options = rng.choice(
        [
            {},
            {"n": 3, "ignore_eos": False, "min_tokens": 20},
            {"n": 2, "stop": ["a ", "zz"], "frequency_penalty": 0.3},
            {"n": 2, "structured_outputs": StructuredOutputsParams(regex=r"([a-f]{3} \d\n){30}")},
            {"n": 2, "use_beam_search": True, "max_tokens": 60},
            {"prompt_logprobs": 0},
        ]
    )
    return [{"role": "user", "content": parts}], SamplingParams(
        **{"seed": seed, "max_tokens": 250, "ignore_eos": True, "logprobs": 1} | options
    )


def answer(cluster, seed):
    output = cluster.client.chat(*seeded_request(seed), cache_salt=secrets.token_hex())
    return output.outputs, output.prompt_logprobs


def strike(pod, kind):
    if kind == "suspend":
        with suspended(psutil.Process(pod.process.pid)):
            time.sleep(2.5 * POD_TIMEOUT)
    else:
        pod.process.send_signal(signal.SIGKILL if kind == "kill" else signal.SIGTERM)
        pod.process.wait()


def test_every_answer_equals_the_fault_free_one_and_nothing_leaks(tiny):
    rng, per_round = random.Random(0), -(-REQUESTS // FAULTS)
    faults = [
        *itertools.islice(
            itertools.cycle(
                itertools.product(["decode", "encoder"], ["kill", "suspend", "restart"])
            ),
            FAULTS,
        )
    ]
    with Cluster(tiny("qwen2_5_vl")) as cluster, ThreadPoolExecutor(per_round) as threads:
        cluster.heal()
        expected = [*threads.map(lambda seed: answer(cluster, seed), range(REQUESTS))]
        seeds, sent = itertools.cycle(range(REQUESTS)), 0
        while faults or sent < REQUESTS:
            running = {
                seed: threads.submit(answer, cluster, seed)
                for seed in itertools.islice(seeds, per_round)
            }
            while faults and not all(future.done() for future in running.values()):
                if victims := cluster.busy(faults[0][0]):
                    strike(rng.choice(victims), faults.pop(0)[1])
                    break
            for seed, future in running.items():
                assert future.result() == expected[seed], f"request {seed}"
            sent += per_round
            cluster.heal()
        failovers = cluster.gateway.metrics()["tectum_failovers_total"]
        print(f"{sent} requests, {FAULTS} faults, {failovers:.0f} streams moved")
        assert failovers > 0
        for pod in [cluster.gateway, *cluster.pods]:
            pod.wait_until_nothing_is_held()


@pytest.fixture(scope="module")
def cluster(tiny, tmp_path_factory):
    """Three pods of each kind, of which a request may lose two. The last tests leave two dead."""
    (fault := tmp_path_factory.mktemp("fault") / "fault").write_text("")
    with Cluster(
        tiny("qwen2_vl"),
        replicas=3,
        gateway_flags=["--max-failovers=1"],
        encoder_flags=["--step-timeout=1"],
        patch=faulty.patch,
        env=os.environ | {"FAULT": str(fault)},
    ) as cluster:
        cluster.fault = fault
        cluster.heal()
        yield cluster


def test_a_stream_that_has_begun_moves_off_a_silent_pod_with_no_token_lost_or_repeated(cluster):
    structure = StructuredOutputsParams(regex=r"([a-f]{3} \d\n){40}")
    request = (
        [{"role": "user", "content": "Hi"}],
        SamplingParams(n=3, seed=1, max_tokens=None, stop="ab", structured_outputs=structure),
    )

    def by_choice(responses):
        return [
            (r.index, r.text, r.token_ids[0], r.finish_reason)
            for r in sorted(responses, key=lambda r: r.index)
        ]

    expected = by_choice(cluster.client.stream_chat(*request))
    faulty.set_fault(cluster.fault, "slow 0.05")
    stream = cluster.client.stream_chat(*request)
    begun = [next(stream) for _ in range(12)]
    (pod,) = cluster.busy("decode")
    with suspended(psutil.Process(pod.process.pid)):
        faulty.set_fault(cluster.fault, "")
        assert by_choice([*begun, *stream]) == expected
    cluster.heal()


@pytest.mark.parametrize("fault", ["pixels wedge", "pixels kill"])
def test_an_image_that_stops_encoders_cannot_stop_them_all(cluster, fault):
    cluster.heal()
    faulty.set_fault(cluster.fault, fault)
    with pytest.raises(Unavailable, match=r"lost 2 encoders, over the limit of 1 \(--max-fail"):
        cluster.client.chat([user(image_part(picture(0)))], cache_salt=fault)
    cluster.wait_until_healthy("encoder", 1)
    faulty.set_fault(cluster.fault, "")


def test_a_request_that_kills_pods_cannot_kill_them_all(cluster):
    faulty.set_fault(cluster.fault, "poison")
    with pytest.raises(
        Unavailable, match=r"lost 2 pods .* over the limit of 1 \(--max-failovers\)"
    ):
        cluster.client.generate([faulty.POISON])
    faulty.set_fault(cluster.fault, "")
    cluster.wait_until_healthy("decode", 1)
    assert cluster.client.generate([70]).outputs[0].token_ids
