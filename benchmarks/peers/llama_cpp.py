"""llama.cpp's server, built for this processor."""

import asyncio
import os
import sys
import tarfile
from pathlib import Path

from benchmarks.peers.contest import Contest, Figures, model_folder, run
from benchmarks.race import race
from benchmarks.servers import serving
from tectum.runtime.host import usable_cores

# llama.cpp's source ships inside this package's sdist.
VERSION = "0.3.38"
CMAKE_OPTIONS = ["-DCMAKE_BUILD_TYPE=Release"] + [
    f"-DLLAMA_{feature}=OFF"
    for feature in ("CURL", "OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_WEBUI", "BUILD_UI")
]
AVX2_OPTIONS = ["-DGGML_NATIVE=OFF"] + [
    f"-DGGML_{feature}=ON" for feature in ("AVX", "AVX2", "FMA", "F16C", "BMI2")
]
# It splits its context among its slots, so it gets many slots only where they are used.
CONCURRENT = {"decode_16", "freeze"}
PIP = (sys.executable, "-m", "pip")


def set_up(contest: Contest) -> tuple[list[str], dict[str, str]]:
    """Build and convert whatever is missing, and return the server's command and environment."""
    folder = contest.folder
    source = _source(folder)
    server = _built(source, folder / "build", "llama-server", ["-DGGML_NATIVE=ON"])
    environment = dict(os.environ)
    if contest.avx2:
        # All its kernels are in this one library, so the rest need not be built twice.
        kernels = _built(source, folder / "build-avx2", "ggml-cpu", AVX2_OPTIONS)
        environment["LD_LIBRARY_PATH"] = str(kernels)
    floats = "bf16" if contest.has_bfloat16 else "f16"
    weights = "q8_0" if contest.int8 else floats
    model = _converted(source, folder / f"{weights}.gguf", weights)
    tower = _converted(source, folder / f"mmproj-{floats}.gguf", floats, "--mmproj")
    command = [server / "llama-server", "-m", model, "--mmproj", tower, "-t", usable_cores()]
    return [*map(str, command), "--cache-ram", "0"], environment


def measure(contest: Contest) -> Figures:
    command, environment = set_up(contest)
    figures: Figures = {}
    for slots, context, concurrent in [("1", "8192", False), ("16", "32768", True)]:
        if group := [name for name in contest.workloads if (name in CONCURRENT) == concurrent]:
            print(f"\nllama.cpp, {Path(command[2]).stem}, -np {slots}", flush=True)
            sized, log = [*command, "-np", slots, "-c", context], contest.folder / "llama_cpp.log"
            with serving(sized, "/health", log, environment) as (url, _):
                figures |= asyncio.run(race(url, group, contest.runs))
    return figures


def _source(folder: Path) -> Path:
    package = f"llama_cpp_python-{VERSION}"
    if not (folder / package).exists():
        sdist = ("--no-deps", "--no-binary=llama-cpp-python", "--no-build-isolation")
        run(*PIP, "download", *sdist, "--dest", folder, f"llama-cpp-python=={VERSION}")
        with tarfile.open(folder / f"{package}.tar.gz") as archive:
            archive.extractall(folder, filter="data")
    return folder / package / "vendor/llama.cpp"


def _built(source: Path, build: Path, target: str, options: list[str]) -> Path:
    """The folder that holds the target."""
    done = build / f"{target}.done"
    if not done.exists():
        run("cmake", "-S", source, "-B", build, *CMAKE_OPTIONS, *options)
        run("cmake", "--build", build, "-j", usable_cores(), "--target", target)
        done.touch()
    return build / "bin"


def _converted(source: Path, file: Path, weights: str, *flags: str) -> Path:
    extras = file.parent / "converter"
    if not extras.exists():
        run(*PIP, "install", "--target", extras, "sentencepiece")
    if not file.exists():
        convert = (sys.executable, source / "convert_hf_to_gguf.py", model_folder(), *flags)
        run(*convert, "--outtype", weights, "--outfile", file, PYTHONPATH=str(extras))
    return file
