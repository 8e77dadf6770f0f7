"""No build of the C++ kernels goes missing, or goes untested for want of a processor."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import torch

from tectum_kernels import _native, cpu
from tests.support import cpu_builds

KERNELS = Path(__file__).parents[2] / "kernels"


def test_the_builds_on_offer_are_those_that_the_processors_flags_allow():
    assert cpu.instruction_sets() == cpu_builds.runnable()


def test_the_default_build_is_the_fastest():
    assert cpu.CpuBackend(torch.bfloat16).name == f"cpu (C++, {cpu_builds.runnable()[0]})"


def test_a_build_that_the_processor_cannot_run_is_refused_by_name():
    every_build = {name for builds in cpu_builds.BUILDS.values() for name in builds}
    for name in every_build - set(cpu_builds.runnable()):
        with pytest.raises(ValueError, match=f"this processor runs .*portable, not {name}$"):
            cpu.CpuBackend(torch.bfloat16, name)


def test_every_build_of_this_architecture_is_compiled_in():
    symbols = subprocess.check_output(["nm", "-C", _native.__file__], text=True)
    compiled = set(re.findall(r" tectum::(\w+)_build\(\)$", symbols, re.MULTILINE))
    assert compiled == set(cpu_builds.of_this_architecture())


def test_the_tests_know_every_build_that_has_a_source_file():
    sources = {file.stem.removeprefix("isa_") for file in KERNELS.glob("csrc/isa_*.cpp")}
    assert sources == {name for builds in cpu_builds.BUILDS.values() for name in builds}


def test_the_avx512_and_amx_builds_match_the_portable_one_on_software_intrinsics(tmp_path):
    """It runs on any processor, so a change to these builds is tested wherever it is made."""
    builds = ["avx512_bf16", "amx", "avx512_vnni", "avx512"]
    sources = [
        "check/compare_builds.cpp",
        "check/software_builds.cpp",
        "csrc/thread_pool.cpp",
        *(f"csrc/isa_{name}.cpp" for name in ["portable", *builds]),
    ]
    # Without optimization, which would take far longer than the comparison does.
    flags = ["-std=c++20", "-O0", "-ffp-contract=off", "-Wno-psabi", "-pthread"]
    program = tmp_path / "compare_builds"
    subprocess.run(
        [os.getenv("CXX", "c++"), *flags, "-DTECTUM_SOFTWARE_AVX512", *sources, "-o", program],
        cwd=KERNELS,
        check=True,
    )
    result = subprocess.run([program], capture_output=True, text=True)
    assert result.stdout.splitlines() == [f"{name}: passed" for name in builds]
