"""`make stress`: every heavy and careless use at full size and at once, beside two bystanders.

The bystanders are a text stream, and a small image every two seconds, with an API key of their own.
Their pauses are compared with those under ordinary load, which runs first on the same services.
"""

import contextlib
import itertools
import multiprocessing
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx
import psutil
import yaml

from benchmarks import stress_load
from tectum.runtime.addresses import free_ports
from tectum.runtime.sizes import format_bytes, parse_bytes
from tests.stress import clients, inputs
from tests.support.server import ROOT, TECTUM, Server

BYSTANDER_KEY = "bystander"
MOST_PAUSE_RATIO = 5
NOTABLE_PAUSE_SECONDS = 2
PROBE_SECONDS = 5  # The chart's timeout for the readiness probe.


@dataclass
class Observations:
    began: float = 0.0
    pauses: dict[str, float] = field(default_factory=dict)  # The longest of each kind.
    failures: list[str] = field(default_factory=list)
    peaks: dict[str, int] = field(default_factory=dict)

    @property
    def longest_pause(self) -> float:
        return max(self.pauses["text"], self.pauses["image"])

    def note_pause(self, kind: str, seconds: float) -> None:
        self.pauses[kind] = max(seconds, self.pauses.get(kind, 0))
        if seconds > NOTABLE_PAUSE_SECONDS:
            elapsed = time.monotonic() - self.began
            print(f"{elapsed:4.0f} s  the {kind} has paused for {seconds:.1f} s", flush=True)


def memory_limits() -> dict[str, int]:
    values = yaml.safe_load((ROOT / "helm/tectum/values.yaml").read_text())
    roles = ("gateway", "encoder", "decode")
    return {role: parse_bytes(values[role]["resources"]["limits"]["memory"]) for role in roles}


@contextlib.contextmanager
def services(model: Path) -> Iterator[dict[str, Any]]:
    """The first word of each name is its role. The last three are there to be harmed."""
    limits = memory_limits()
    with contextlib.ExitStack() as stack:

        def start(role: str, *flags: str, **options: Any) -> Any:
            return stack.enter_context(Server(role, model, *flags, **options))

        # These are the defaults under the chart's limits, but for the times. The tiny model's steps
        # are short, so the queues are tried against a short --max-wait.
        decode = ["--max-wait=30", f"--kv-cache-memory-bytes={limits['decode'] // 4}"]
        gateway = ["--max-wait=30", f"--gateway-memory-bytes={limits['gateway']}"]
        gateway += ["--api-key", BYSTANDER_KEY, stress_load.KEY]
        pods = {
            "encoder": start("encoder", "--max-unit-seconds=1"),
            "decode": start("decode", *decode),
            "decode that dies": start("decode", *decode),
        }
        gateway.append(f"--encoder={pods['encoder'].address}")
        both = [f"--decode={pods[name].address}" for name in ("decode", "decode that dies")]
        pods["gateway"] = start("gateway", *gateway, *both)
        few_descriptors = clients.with_few_descriptors(TECTUM)
        patient = [*gateway, *both, "--max-wait=300"]  # Its own stop must not time its clients out.
        pods["gateway that stops"] = start("gateway", *patient, program=few_descriptors)
        for pod in pods.values():
            pod.wait_until_ready()
        nowhere = f"--decode=127.0.0.1:{free_ports(1)[0]}"
        pods["gateway with no decode pod"] = orphan = start("gateway", *gateway, nowhere)
        while orphan.status_of("/v1/models") != 401:
            time.sleep(0.1)
        for name in ("gateway that stops", "gateway with no decode pod"):
            for thread in psutil.Process(pods[name].process.pid).threads():
                os.setpriority(os.PRIO_PROCESS, thread.id, stress_load.ELSEWHERE)
        yield pods


def bystander(url: str, kind: str, seen: Observations) -> Callable[[], None]:
    http = httpx.Client(
        base_url=url, headers=clients.bearer(BYSTANDER_KEY), timeout=120, trust_env=False
    )

    def ask() -> None:
        body = inputs.chat(max_tokens=100) if kind == "text" else inputs.small_image()
        times = [time.monotonic()]
        with http.stream("POST", clients.CHAT, json=body | {"stream": True}) as response:
            for line in filter(None, response.iter_lines()):
                times.append(time.monotonic())
                if '"error"' in line:
                    seen.failures.append(f"the {kind} bystander got {line}")
        seen.note_pause(kind, max(later - earlier for earlier, later in itertools.pairwise(times)))

    return ask


def prober(pods: dict[str, Any], seen: Observations) -> Callable[[], None]:
    http = httpx.Client(timeout=PROBE_SECONDS, trust_env=False, headers={"connection": "close"})

    def probe() -> None:
        for name in ("gateway", "encoder", "decode", "gateway with no decode pod"):
            began = time.monotonic()
            http.get(f"{pods[name].url}/healthz").raise_for_status()
            seen.note_pause("probe", time.monotonic() - began)

    return probe


def memory_watch(pods: dict[str, Any], seen: Observations) -> Callable[[], None]:
    """Kills a service that passes its limit, as the kernel would in a pod."""
    limits = memory_limits()
    processes = {name: psutil.Process(pod.process.pid) for name, pod in pods.items()}

    def watch() -> None:
        for name, process in processes.items():
            with contextlib.suppress(psutil.NoSuchProcess):
                used = clients.resident_bytes(process)
                seen.peaks[name] = max(used, seen.peaks.get(name, 0))
                if used > limits[name.split()[0]]:
                    seen.failures.append(f"{name} took {format_bytes(used)}")
                    process.kill()

    return watch


def observe(
    load: Callable[[stress_load.Addresses, Any], None], pods: dict[str, Any]
) -> Observations:
    """The load runs in another process, so that it cannot delay the bystanders' own clock."""
    seen, has_ended = Observations(), threading.Event()

    def repeat(action: Callable[[], None], seconds: float) -> None:
        while not has_ended.wait(seconds):
            try:
                action()
            except httpx.HTTPError as error:
                seen.failures.append(f"{error.request.url} failed: {error!r}")

    url = pods["gateway"].url
    watchers = [
        (bystander(url, "text", seen), 0.0),
        (bystander(url, "image", seen), 2.0),
        (prober(pods, seen), 1.0),
        (memory_watch(pods, seen), 0.1),
    ]
    threads = [threading.Thread(target=repeat, args=watcher) for watcher in watchers]
    addresses = {name: (pod.port, pod.grpc_port, pod.process.pid) for name, pod in pods.items()}
    context = multiprocessing.get_context("spawn")
    has_begun = context.Event()
    process = context.Process(target=load, args=(addresses, has_begun))
    process.start()
    while process.is_alive() and not has_begun.wait(1):
        pass
    seen.began = time.monotonic()
    for thread in threads:
        thread.start()
    process.join()
    has_ended.set()
    for thread in threads:
        thread.join()
    if process.exitcode:
        seen.failures.append(f"{load.__name__} did not get the answers that it expects")
    return seen


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as quiet:  # noqa: PTH123
        model = inputs.long_context_model(Path(folder))
        with contextlib.ExitStack() as stack:
            pods = stack.enter_context(services(model))
            ordinary = observe(stress_load.ordinary_load, pods)
            stressed = observe(stress_load.careless_load, pods)
            failures = ordinary.failures + stressed.failures
            for name, pod in pods.items():
                if pod.process.poll() is not None and name != "decode that dies":
                    failures.append(f"{name} ended: {pod.log[-2000:]}")
                if "Traceback" in pod.log:
                    failures.append(f"{name} logged {pod.log[pod.log.index('Traceback') :][:3000]}")
            with contextlib.redirect_stdout(quiet):  # A server prints its log as it stops.
                stack.close()

    for name, peak in stressed.peaks.items():
        limit = memory_limits()[name.split()[0]]
        print(f"{name:>27}: {format_bytes(peak)} at its peak, of {format_bytes(limit)}")
    for kind in ("text", "image", "probe"):
        before, after = ordinary.pauses[kind], stressed.pauses[kind]
        print(f"{kind:>27}: longest pause {after:.2f} s, and {before:.2f} s under ordinary load")
    ratio = stressed.longest_pause / ordinary.longest_pause
    print(f"The bystanders' longest pause is {ratio:.1f} times that under ordinary load.")
    if ratio > MOST_PAUSE_RATIO:
        failures.append(f"that is over {MOST_PAUSE_RATIO} times")
    print(*(f"FAILED: {failure}" for failure in [*dict.fromkeys(failures)][:10]), sep="\n")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
