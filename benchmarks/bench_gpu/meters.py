"""What the services and the GPU did over a stretch of time."""

import asyncio
import contextlib
import statistics
import time
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field

import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.bench_gpu.client import get

_SAMPLE_SECONDS = 0.05


@dataclass
class Reading:
    start: float
    end: float = 0
    counters: dict[str, float] = field(default_factory=dict)  # How much each metric rose.
    gpu_busy: list[float] = field(default_factory=list)
    # For each service, the cores that it used, and those that its busiest thread did.
    cores: dict[str, tuple[float, float]] = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        return self.end - self.start

    def mean(self, histogram: str) -> float:
        return self.counters[f"{histogram}_sum"] / max(1, self.counters[f"{histogram}_count"])

    def idle_text(self) -> str:
        if not self.gpu_busy:
            return "GPU idle not measured"
        return f"GPU idle {1 - statistics.fmean(self.gpu_busy):.1%}"

    def processor_text(self) -> str:
        uses = (f"{name} {all_:.0%} ({top:.0%})" for name, (all_, top) in self.cores.items())
        return f"processor (busiest thread): {', '.join(uses)}"


@dataclass(frozen=True)
class ProcessorUse:
    taken_at: float
    seconds: float
    seconds_by_thread: Mapping[int, float]

    @classmethod
    def of(cls, processes: list[psutil.Process]) -> "ProcessorUse":
        seconds = 0.0
        threads: dict[int, float] = {}
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                seconds += sum(process.cpu_times()[:2])
                threads |= {t.id: t.user_time + t.system_time for t in process.threads()}
        return cls(time.monotonic(), seconds, threads)

    def cores_since(self, earlier: "ProcessorUse") -> tuple[float, float]:
        """Those that all threads used, and those that the busiest did."""
        elapsed, before = self.taken_at - earlier.taken_at, earlier.seconds_by_thread
        rises = [used - before.get(thread, 0) for thread, used in self.seconds_by_thread.items()]
        return (self.seconds - earlier.seconds) / elapsed, max(rises, default=0) / elapsed


class Meters:
    def __init__(self, port: int, serve_pid: int, gpu_busy: Callable[[], float] | None) -> None:
        self._port = port
        self._gpu_busy = gpu_busy
        self._serve = psutil.Process(serve_pid)

    async def metrics(self) -> dict[str, float]:
        """Each metric, summed over its labels."""
        # Here and below, slow work is on a thread, or the streams would seem to pause.
        return await asyncio.to_thread(_totals, await get(self._port, "/metrics"))

    @contextlib.asynccontextmanager
    async def reading(self) -> AsyncIterator[Reading]:
        """The reading is complete after the block."""
        earlier_use = await asyncio.to_thread(self._processor_use)
        page = await get(self._port, "/metrics")
        reading = Reading(time.monotonic())
        sampler = asyncio.create_task(self._sample_gpu(reading))
        try:
            yield reading
        finally:
            sampler.cancel()
        later_page = await get(self._port, "/metrics")
        reading.end = time.monotonic()
        for name, use in (await asyncio.to_thread(self._processor_use)).items():
            reading.cores[name] = use.cores_since(earlier_use[name])
        earlier, later = _totals(page), _totals(later_page)
        reading.counters = {name: value - earlier.get(name, 0) for name, value in later.items()}

    def _processor_use(self) -> dict[str, ProcessorUse]:
        services = service_processes(self._serve) | {"load": [psutil.Process()]}
        return {name: ProcessorUse.of(processes) for name, processes in services.items()}

    async def _sample_gpu(self, reading: Reading) -> None:
        while self._gpu_busy:
            reading.gpu_busy.append(await asyncio.to_thread(self._gpu_busy))
            await asyncio.sleep(_SAMPLE_SECONDS)


def service_processes(serve: psutil.Process) -> dict[str, list[psutil.Process]]:
    """The processes under `tectum serve`, workers included, by service."""
    services: dict[str, list[psutil.Process]] = {}
    for child in serve.children():
        words = child.cmdline()
        name = words[words.index("tectum") + 1]
        services.setdefault(name, []).extend([child, *child.children(recursive=True)])
    return services


def _totals(page: str) -> dict[str, float]:
    totals: dict[str, float] = {}
    for family in text_string_to_metric_families(page):
        for sample in family.samples:
            totals[sample.name] = totals.get(sample.name, 0) + sample.value
    return totals


def nvml_utilization(gpu_uuid: str) -> Callable[[], float] | None:
    """Reads the share of NVML's last period, of up to a second, in which some kernel ran."""
    try:
        import pynvml

        pynvml.nvmlInit()
        gpu = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{gpu_uuid}")
        pynvml.nvmlDeviceGetUtilizationRates(gpu)
    except Exception as error:  # The other figures are still worth having.
        print(f"idle time needs NVML, through the package nvidia-ml-py: {error!r}")
        return None
    return lambda: float(pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu) / 100
