"""The terms on which every side races, and what setting a peer up needs."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tectum.models.loading.checkpoint import Checkpoint
from tectum.runtime.settings import DEFAULT_MODEL

Figures = dict[str, Any]  # By workload, as `race` returns them.


@dataclass(frozen=True)
class Contest:
    folder: Path
    workloads: list[str]
    runs: int
    avx2: bool  # Whether everyone is held to AVX2.
    has_bfloat16: bool  # Whether the instructions in use have a bfloat16 dot product.
    int8: bool = False  # Whether the language model has 8-bit weights.


def model_folder() -> Path:
    return Checkpoint.find(DEFAULT_MODEL, with_weights=True).folder


def run(*command: object, **environment: str) -> None:
    """With the programs of .venv, such as cmake, on the path."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(
        [str(word) for word in command], check=True, env=os.environ | environment | {"PATH": path}
    )
