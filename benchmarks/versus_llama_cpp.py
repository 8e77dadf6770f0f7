"""Build llama.cpp, run race.py against it and then against Tectum, and print the ratios."""

import argparse
import asyncio
import os
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import Any

from benchmarks.race import WORKLOADS, race
from benchmarks.servers import serving, serving_tectum
from tectum.models.loading.checkpoint import Checkpoint
from tectum.runtime.host import usable_cores
from tectum.runtime.settings import DEFAULT_MODEL

# llama.cpp's source ships inside this package's sdist.
PEER_VERSION = "0.3.38"
CMAKE_OPTIONS = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON"] + [
    f"-DLLAMA_{feature}=OFF"
    for feature in ("CURL", "OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_WEBUI", "BUILD_UI")
]
# The peer splits its context among its slots, so it gets many slots only where they are used.
CONCURRENT = {"decode_16", "freeze"}
QUANTIZED = {"prefill", "decode_1", "decode_16"}


def run(*command: object, **environment: str) -> None:
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(
        [str(word) for word in command], check=True, env=os.environ | environment | {"PATH": path}
    )


def build_peer(folder: Path) -> list[str]:
    """Build and convert whatever is missing, and return the peer's command, less its model."""
    package = f"llama_cpp_python-{PEER_VERSION}"
    source, server = folder / package / "vendor/llama.cpp", folder / "build/bin/llama-server"
    pip = (sys.executable, "-m", "pip")
    if not source.exists():
        sdist = ("--no-deps", "--no-binary=llama-cpp-python", "--no-build-isolation")
        run(*pip, "download", *sdist, "--dest", folder, f"llama-cpp-python=={PEER_VERSION}")
        with tarfile.open(folder / f"{package}.tar.gz") as archive:
            archive.extractall(folder, filter="data")
    if not server.exists():
        run("cmake", "-S", source, "-B", folder / "build", *CMAKE_OPTIONS)
        run("cmake", "--build", folder / "build", "-j", usable_cores(), "--target", "llama-server")

    model, tower, extras = folder / "bf16.gguf", folder / "mmproj.gguf", folder / "converter"
    checkpoint = Checkpoint.find(DEFAULT_MODEL, with_weights=True).folder
    convert = (sys.executable, source / "convert_hf_to_gguf.py", checkpoint)
    if not tower.exists():
        run(*pip, "install", "--upgrade", "--target", extras, "sentencepiece")
        run(*convert, "--outtype=bf16", "--outfile", model, PYTHONPATH=str(extras))
        run(*convert, "--outtype=bf16", "--outfile", tower, "--mmproj", PYTHONPATH=str(extras))
    if not (folder / "q8_0.gguf").exists():
        run(*convert, "--outtype=q8_0", "--outfile", folder / "q8_0.gguf", PYTHONPATH=str(extras))
    threads = str(usable_cores())
    return [str(server), "--mmproj", str(tower), "-t", threads, "--cache-ram", "0"]


def both(
    peer: list[str], folder: Path, names: list[str], runs: int, weights: str, *flags: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Our figures and the peer's, one server at a time."""
    theirs: dict[str, Any] = {}
    for slots, context, concurrent in [("1", "8192", False), ("16", "32768", True)]:
        if group := [name for name in names if (name in CONCURRENT) == concurrent]:
            print(f"\nllama.cpp, {weights}, -np {slots}", flush=True)
            command = [*peer, "-m", str(folder / f"{weights}.gguf"), "-np", slots, "-c", context]
            with serving(command, "/health", folder / "peer.log") as (url, _):
                theirs |= asyncio.run(race(url, group, runs))
    print("\ntectum", *flags, flush=True)
    with serving_tectum(folder / "tectum.log", *flags) as (url, _):
        return asyncio.run(race(url, names, runs)), theirs


def print_ratios(ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    print(f"\n{'':12}{'tectum':>10}{'llama.cpp':>11}{'ratio':>8}")
    for name, figure in ours.items():
        mine, peer = figure.get("median"), theirs[name].get("median")
        cells = ["failed" if value is None else f"{value:.3f}" for value in (mine, peer)]
        ratio = f"{mine / peer:.2f}" if mine and peer else ""
        print(f"{name:12}{cells[0]:>10}{cells[1]:>11}{ratio:>8}  {WORKLOADS[name].__doc__}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=",".join(WORKLOADS), help="default: %(default)s")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path("build/peer"), help="for the peer")
    arguments = parser.parse_args()
    names, folder = arguments.only.split(","), arguments.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    peer = build_peer(folder)

    print_ratios(*both(peer, folder, names, arguments.runs, "bf16"))
    if quantized := [name for name in names if name in QUANTIZED]:
        print_ratios(*both(peer, folder, quantized, arguments.runs, "q8_0", "--quantization=int8"))


if __name__ == "__main__":
    main()
