"""OpenVINO, through optimum-intel. It is a library, so a script of ours calls and times it."""

import json
import sys
from pathlib import Path

from benchmarks.peers.contest import Contest, Figures, model_folder, run
from tectum.runtime.host import usable_cores

# Its export needs an older transformers, so it has an environment of its own.
PACKAGES = [
    *("torch==2.14.1", "torchvision==0.29.1", "transformers==4.57.6"),
    *("optimum-intel==2.2.0", "openvino==2026.4.1", "num2words", "av"),
]
WORKLOADS = ("photo", "prefill", "decode_1", "decode_16")
NO_TELEMETRY = {"CI": "true"}
# For its own kernels, for those of oneDNN, and for torch's, which prepare the inputs.
AVX2 = {"OV_CPU_MAX_ISA": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}


def set_up(contest: Contest) -> tuple[Path, Path]:
    """Install and export whatever is missing, and return its Python and the model's folder."""
    programs = contest.folder / "openvino/bin"
    if not (programs / "optimum-cli").exists():
        run(sys.executable, "-m", "venv", programs.parent)
        run(programs / "python", "-m", "pip", "install", *PACKAGES)
    weights = "int8" if contest.int8 else "fp16"
    model = contest.folder / f"openvino-{weights}"
    if not (model / "openvino_language_model.bin").exists():
        export = (programs / "optimum-cli", "export", "openvino", "--task=image-text-to-text")
        run(*export, "-m", model_folder(), "--weight-format", weights, model, **NO_TELEMETRY)
    return programs / "python", model


def measure(contest: Contest) -> Figures:
    names = [name for name in contest.workloads if name in WORKLOADS]
    if not names:
        return {}
    python, model = set_up(contest)
    # It widens the file's weights to this type as it loads them.
    precision = "bf16" if contest.has_bfloat16 else "f32"
    print(f"\nOpenVINO, {model.name}, computing in {precision}", flush=True)
    script, results = Path(__file__).with_name("time_openvino.py"), contest.folder / "openvino.json"
    options = ("--precision", precision, "--threads", usable_cores(), "--runs", contest.runs)
    environment = NO_TELEMETRY | (AVX2 if contest.avx2 else {})
    run(python, "-P", script, model, results, *names, *options, **environment)
    figures: Figures = json.loads(results.read_text())
    return figures
