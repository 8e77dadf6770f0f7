"""Which C++ builds this processor must run, worked out without asking the kernels."""

import platform
import re
from pathlib import Path

_AVX512 = {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
_AVX512_BF16 = _AVX512 | {"avx512_bf16", "avx512_vnni", "avx512vbmi"}
_AVX2 = {"avx2", "fma", "f16c"}
# Each architecture's builds, best first, with the flags of /proc/cpuinfo that they need.
BUILDS = {
    "x86_64": {
        "avx512_bf16": _AVX512_BF16,
        "amx": _AVX512_BF16 | {"amx_tile", "amx_bf16", "amx_int8"},
        "avx512_vnni": _AVX512 | {"avx512_vnni"},
        "avx512": _AVX512,
        "avx2_vnni": _AVX2 | {"avx_vnni"},
        "avx2": _AVX2,
        "portable": set(),
    },
    "aarch64": {
        "neon_bf16": {"bf16", "asimddp"},
        "neon_dotprod": {"asimddp"},
        "neon": set(),
        "portable": set(),
    },
}


def of_this_architecture():
    machine = platform.machine().replace("arm64", "aarch64")
    return BUILDS.get(machine, {"portable": set()})


def runnable():
    flags = _processor_flags()
    return [name for name, needed in of_this_architecture().items() if needed <= flags]


def not_runnable():
    """The flags that the processor lacks, for each build that it cannot run."""
    flags = _processor_flags()
    lacking = {name: needed - flags for name, needed in of_this_architecture().items()}
    return {name: sorted(missing) for name, missing in lacking.items() if missing}


def _processor_flags():
    cpuinfo = Path("/proc/cpuinfo")
    if not cpuinfo.exists():
        return set()
    line = re.search(r"^(?:flags|Features)\s*:(.*)", cpuinfo.read_text(), re.MULTILINE)
    return set(line[1].split()) if line else set()
