"""The programs that `make tools` installs from conda-forge."""

import os
import shutil
import subprocess

import pytest

from tests.support.server import ROOT

_BIN = ROOT / ".tools/bin"


def tool(name):
    if not (_BIN / name).exists() and not shutil.which("micromamba"):
        pytest.skip(f"{name} comes from conda-forge, and micromamba is missing")
    return _BIN / name


def run(name, *arguments, check=True, **options):
    """Its output. With `check=False`, the whole result."""
    environment = (
        os.environ | {"PATH": f"{_BIN}{os.pathsep}{os.environ['PATH']}"} | options.pop("env", {})
    )
    command = [tool(name), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, **options)
    if not check:
        return result
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
