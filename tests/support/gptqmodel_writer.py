"""Has GPTQModel itself quantize a checkpoint, in a process of its own.

It brings pandas, pyarrow and more, so it is installed under build/ only for the tests that use it.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch

from tests.support.quantized import stored, write_copy
from tests.support.server import ROOT

PACKAGES = (
    *("gptqmodel==7.7.0", "datasets==5.2.0", "defuser==0.0.28", "device-smi==0.5.7"),
    *("dill==0.4.1", "logbar==0.4.15", "multiprocess==0.70.19", "pandas==3.1.2", "pyarrow==27.0.0"),
    *("pypcre==0.6.4", "threadpoolctl==3.8.0", "tokenicer==0.0.14", "torchao==0.18.0"),
)
_TARGET = ROOT / "build" / PACKAGES[0].replace("==", "-")


def gptqmodel(source, folder, **settings):
    """The quantized checkpoint, and one with the weights that GPTQModel reads back from it."""
    if not (_TARGET / "finished").exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        subprocess.run([*pip, "--upgrade", f"--target={_TARGET}", *PACKAGES], check=True)
        (_TARGET / "finished").touch()
    # With fewer than two workers, which is its choice on two cores, it does not start.
    variables = {"PYTHONPATH": f"{_TARGET}{os.pathsep}{ROOT}", "GPTQMODEL_CPU_WORKERS": "2"}
    command = [sys.executable, "-m", __name__, source, folder, json.dumps(settings)]
    folder.mkdir(exist_ok=True)
    subprocess.run(command, env=os.environ | variables, cwd=folder, check=True)
    return folder / "quantized", folder / "plain"


def _write(source, folder, settings):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
    from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm

    torch.manual_seed(0)
    config = QuantizeConfig(bits=4, device="cpu", offload_to_disk=False, **settings)
    model = GPTQModel.load(str(source), config)
    prompts = torch.randint(200, (8, 1, 64))
    model.quantize([{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in prompts])
    model.save(str(folder / "quantized"))

    plain = stored(folder / "quantized")  # AWQ changes the norms too.
    is_awq = settings.get("method") == "awq"
    backend = BACKEND.TORCH_AWQ if is_awq else BACKEND.TORCH
    loaded = GPTQModel.load(str(folder / "quantized"), device="cpu", backend=backend)
    for name, layer in loaded.model.named_modules():
        if f"{name}.qweight" in plain:
            # It rounds each weight to the dtype of its scale.
            layer.scales = plain[f"{name}.scales"].float()
            if is_awq:
                weight = dequantize_gemm(
                    layer.qweight, layer.qzeros, layer.scales, 4, layer.group_size
                )
            else:
                weight = layer.dequantize_weight()
            for part in ("qweight", "qzeros", "scales", "g_idx"):
                plain.pop(f"{name}.{part}", None)
            plain[f"{name}.weight"] = weight.T
    write_copy(source, folder / "plain", plain)


if __name__ == "__main__":
    _write(Path(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3]))
