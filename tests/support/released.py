"""A runnable `tectum` of any commit, built once under build/released/."""

import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from dataclasses import dataclass
from pathlib import Path

_ROOT = Path(__file__).parents[2]
_PRINT_ORIGINS = """
import tectum, tectum_kernels._native
print(tectum.__file__, tectum_kernels.__file__, tectum_kernels._native.__file__, sep="\\n")
"""

RELEASED: str = re.findall(r"^RELEASED := (\w+)$", (_ROOT / "Makefile").read_text(), re.M)[0]


@dataclass(frozen=True)
class Installation:
    tree: Path  # The commit's files.
    environment: Path

    @property
    def python(self) -> Path:
        return self.environment / "bin/python"

    @property
    def tectum(self) -> Path:
        return self.environment / "bin/tectum"


def install(commit: str = RELEASED) -> Installation:
    """The commit's own code and C++ kernels, on the dependencies of the running Python."""
    folder = _ROOT / "build/released" / _full_name(commit)
    installation = Installation(folder / "tree", folder / "venv")
    finished = folder / "finished"
    if not finished.exists():
        shutil.rmtree(folder, ignore_errors=True)
        _extract(commit, installation.tree)
        _create_environment(installation.environment)
        pip = [str(installation.python), "-P", "-m", "pip", "install", "--quiet"]
        offline = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
        subprocess.run([*pip, *offline, str(installation.tree)], check=True)
        finished.touch()
    _check_origins(installation)
    return installation


def _full_name(commit: str) -> str:
    command = ["git", "rev-parse", "--verify", "--quiet", f"{commit}^{{commit}}"]
    found = subprocess.run(command, cwd=_ROOT, capture_output=True, text=True)
    if found.returncode:
        raise RuntimeError(f"this clone lacks the commit {commit}: run git fetch --unshallow")
    return found.stdout.strip()


def _extract(commit: str, tree: Path) -> None:
    tree.mkdir(parents=True)
    archive = subprocess.check_output(["git", "archive", commit], cwd=_ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=tree, check=True)


def _create_environment(environment: Path) -> None:
    """Python does not run the .pth files of a folder that a .pth file names. So the borrowed
    packages come without the import hook of an editable install, which would load today's code.
    """
    venv.create(environment, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))
    borrowed = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    (packages / "borrowed.pth").write_text("\n".join(borrowed) + "\n")


def _check_origins(installation: Installation) -> None:
    command = [str(installation.python), "-P", "-c", _PRINT_ORIGINS]
    for origin in subprocess.check_output(command, text=True).splitlines():
        if not Path(origin).is_relative_to(installation.environment):
            raise RuntimeError(f"{installation.python} imports {origin}, which is not its own")
