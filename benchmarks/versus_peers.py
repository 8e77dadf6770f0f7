"""Run race.py's workloads on llama.cpp, OpenVINO and Tectum in turn, and print the ratios."""

import argparse
import asyncio
import statistics
from dataclasses import replace
from pathlib import Path

from benchmarks.peers import llama_cpp, openvino
from benchmarks.peers.contest import Contest, Figures
from benchmarks.race import WORKLOADS, race
from benchmarks.servers import serving_tectum
from tectum_kernels import cpu

QUANTIZED = ("prefill", "decode_1", "decode_16")
RATES = ("decode_1", "decode_16")  # The other figures are times.


def tectum_flags(contest: Contest) -> list[str]:
    flags = []
    if contest.avx2:
        flags.append("--kernels=avx2")
    if contest.int8:
        flags.append("--quantization=int8")
    return flags


def measure_tectum(contest: Contest) -> Figures:
    flags = tectum_flags(contest)
    print("\ntectum", *flags, flush=True)
    with serving_tectum(contest.folder / "tectum.log", *flags) as (url, _):
        return asyncio.run(race(url, contest.workloads, contest.runs))


def compare_towers(contest: Contest) -> None:
    """Two of our servers take turns, one of them with an int8 tower."""
    print("\ntectum, without and with --encoder-quantization int8", flush=True)
    flags, folder = tectum_flags(contest), contest.folder
    with (
        serving_tectum(folder / "tectum.log", *flags) as (plain, _),
        serving_tectum(folder / "int8.log", *flags, "--encoder-quantization=int8") as (int8, _),
    ):
        rounds = [
            [asyncio.run(race(url, ["photo"], 1))["photo"]["median"] for url in (plain, int8)]
            for _ in range(contest.runs)
        ]
    ratio = statistics.median(second / first for first, second in rounds)
    print(f"With an int8 tower, a photo takes {ratio:.2f} of the time")


def compare_peers(contest: Contest) -> None:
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

    for contest in contests:
        compare_peers(contest)
    if "photo" in names:
        compare_towers(plain)


if __name__ == "__main__":
    main()
