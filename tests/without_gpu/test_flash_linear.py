"""Finding flash-linear-attention, and calling it."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from tectum_kernels import StateBatch, Transfers
from tectum_kernels.gpu.flash_linear import Prefills, installed_flash_linear
from tests.support.server import ROOT


@pytest.mark.slow
def test_the_real_library_prefills_from_and_into_our_states(tmp_path):
    # It stays out of the environment, where transformers would call it and find no GPU.
    install = ["pip", "install", "-q", "--no-deps", "--target", tmp_path]
    subprocess.run([sys.executable, "-m", *install, "fla-core==0.6.2", "einops"], check=True)
    result = subprocess.run(
        [sys.executable, "-m", "tests.without_gpu.interpreted_fla"],
        cwd=ROOT,
        env=os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "flash-linear-attention" in result.stdout


def test_a_steps_prefills_are_found_with_no_wait_for_the_device():
    """A meta tensor cannot be read, so a wait would fail."""
    transfers, tables = Transfers(torch.device("meta")), torch.zeros(3, 2, dtype=torch.int32)
    batch = StateBatch(torch.tensor([0, 70, 71, 74], dtype=torch.int32), tables, tables, 70)
    prefills = Prefills.of(batch.moved(transfers.upload), transfers)
    assert (len(prefills.rows), len(prefills.sources), len(prefills.chunk_indices)) == (73, 2, 3)


def test_a_library_that_is_missing_or_too_old_is_left_out(monkeypatch, caplog):
    def install(version):
        monkeypatch.setitem(sys.modules, "fla", version and SimpleNamespace(__version__=version))
        return installed_flash_linear()

    operations = SimpleNamespace(chunk_gated_delta_rule=print)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", operations)
    assert install("0.10.0.dev1")
    assert install(None) is None
    assert install("0.4.2") is None
    assert caplog.messages == [
        "flash-linear-attention is installed but cannot be used: its version is 0.4.2, under 0.6.2"
    ]
