"""Run race.py's workloads on llama.cpp, OpenVINO and Tectum in turn, and print the ratios."""

import argparse
import asyncio
from dataclasses import replace
from pathlib import Path

from benchmarks.peers import llama_cpp, openvino
from benchmarks.peers.contest import Contest, Figures
from benchmarks.race import WORKLOADS, race
from benchmarks.servers import serving_tectum
from tectum_kernels import cpu

QUANTIZED = ("prefill", "decode_1", "decode_16")
RATES = ("decode_1", "decode_16")  # The other figures are times.
# The small model's stories repeat themselves, so speculation would flatter us. No peer uses it.
NO_SPECULATION = '--speculative-config={"method": "none"}'


def measure_tectum(contest: Contest, *flags: str) -> Figures:
    if contest.avx2:
        flags += ("--kernels=avx2",)
    if contest.int8:
        flags += ("--quantization=int8",)
    print("\ntectum", *flags, flush=True)
    with serving_tectum(contest.folder / "tectum.log", NO_SPECULATION, *flags) as (url, _):
        return asyncio.run(race(url, contest.workloads, contest.runs))


def hold(contest: Contest) -> Figures:
    """Print a table of all three, and return our figures."""
    peers = [llama_cpp.measure(contest), openvino.measure(contest)]
    ours = measure_tectum(contest)
    print(f"\n{'':12}{'tectum':>10}{'llama.cpp':>10}{'OpenVINO':>10}{'over best':>10}")
    for name in contest.workloads:
        medians = [side.get(name, {}).get("median") for side in (ours, *peers)]
        mine, theirs = medians[0], [median for median in medians[1:] if median]
        best = max if name in RATES else min
        ratio = f"{mine / best(theirs):.2f}" if mine and theirs else "-"
        cells = "".join(f"{median:10.3f}" if median else f"{'-':>10}" for median in medians)
        print(f"{name:12}{cells}{ratio:>10}  {WORKLOADS[name].__doc__}")
    return ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=",".join(WORKLOADS), help="default: %(default)s")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--avx2", action="store_true", help="hold all three to AVX2")
    parser.add_argument("--folder", type=Path, default=Path("build/peer"), help="for the peers")
    arguments = parser.parse_args()
    names, folder = arguments.only.split(","), arguments.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    has_bfloat16 = not arguments.avx2 and cpu.instruction_sets()[0].endswith("bf16")
    plain = Contest(folder, names, arguments.runs, arguments.avx2, has_bfloat16)
    int8 = replace(plain, workloads=[name for name in names if name in QUANTIZED], int8=True)
    contests = [plain, int8] if int8.workloads else [plain]
    for contest in contests:  # Building between two measurements would set them far apart in time.
        llama_cpp.set_up(contest)
        openvino.set_up(contest)

    ours = hold(plain)
    if usual := ours.get("photo", {}).get("median"):
        figures = measure_tectum(replace(plain, workloads=["photo"]), "--encoder-quantization=int8")
        print(f"With an int8 tower, a photo takes {figures['photo']['median'] / usual:.2f} as long")
    if int8.workloads:
        hold(int8)


if __name__ == "__main__":
    main()
