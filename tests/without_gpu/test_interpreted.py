"""The GPU back end under Triton's interpreter."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.media import picture
from tests.support.reference import Case, Reference, greedy
from tests.support.server import ROOT, Server, serving

INTERPRETING = os.environ | {"TRITON_INTERPRET": "1"}


@pytest.mark.timeout(3000)  # It is a whole suite.
@pytest.mark.parametrize(
    ("marks", "fewest"), [("not slow", 120), pytest.param("slow", 2, marks=pytest.mark.slow)]
)
def test_the_gpu_tests_pass_with_only_torch_triton_and_transformers(marks, fewest):
    command = [
        sys.executable,
        "-m",
        "tests.without_gpu.bare_pytest",
        "--confcutdir=tests/gpu",
        "tests/gpu",
        "-q",
        f"-m={marks}",
    ]
    environment = INTERPRETING | {"HF_HUB_OFFLINE": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) >= fewest


@pytest.mark.slow
@pytest.mark.timeout(3000)
def test_the_kernels_pass_and_compile_with_the_oldest_triton(tmp_path):
    # Its interpreter takes an array of one for an integer, which numpy 2.4 refuses.
    install = ["pip", "install", "-q", "--no-deps", "--target", tmp_path]
    subprocess.run([sys.executable, "-m", *install, "triton==3.6.0", "numpy==2.3.5"], check=True)
    for environment, arguments in [
        (INTERPRETING, ["--confcutdir=tests/gpu", "tests/gpu"]),
        (os.environ, ["tests/without_gpu/test_compiled.py", "-k", "every_kernel"]),
    ]:
        result = subprocess.run(
            [sys.executable, "-m", "pytest", "-q", *arguments],
            cwd=ROOT,
            env=environment | {"PYTHONPATH": str(tmp_path)},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout + result.stderr


def test_a_tiny_model_is_served_through_the_gpu_back_end(tiny_vlm):
    case, reference = Case((picture(0), "Hi"), {"do_image_splitting": False}), Reference(tiny_vlm)
    with serving(
        tiny_vlm,
        "--kernels=gpu",
        "--device=cpu",
        "--dtype=float32",
        "--max-model-len=64",
        env=INTERPRETING,
    ) as server:
        assert server.log.count("back end: gpu (cpu, Triton)") == 2
        greedy(reference.model(), reference.inputs(case), 3).assert_matches(
            case.ask(server, max_tokens=3)
        )


@pytest.mark.parametrize(
    ("target", "arguments"), [("test-gpu", ""), ("bench-gpu", "--only qwen3.5 experts")]
)
def test_the_gpu_targets_fail_when_there_is_no_gpu(target, arguments):
    environment = INTERPRETING | {"CUDA_VISIBLE_DEVICES": ""}
    command = ["make", target, f"ARGS={arguments}"]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode != 0
    # The benchmark's first part does not keep the second from running.
    complaints = re.findall("torch finds no GPU$", result.stderr, re.M)
    assert len(complaints) == (2 if arguments else 1)


def test_asking_for_a_gpu_that_is_not_there_fails_at_start_up(tiny_llama):
    with Server(
        "decode", tiny_llama, "--device=cuda", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    ) as decode:
        assert decode.process.wait(120) == 1
        assert "torch finds 0 GPUs, and needs 1 (--device" in decode.log
