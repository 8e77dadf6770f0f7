"""The services and the benchmark, uninstalled, with only the packages that docs/gpu.md lists."""

import os
import re
import subprocess
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.media import encode, image_part, picture, user, video_part
from tests.support.media_variants import CLEAN
from tests.support.pdfs import file_part, numbered_pdf
from tests.support.server import ROOT, serving


def documented_packages(*rows):
    lines = (ROOT / "docs/gpu.md").read_text().splitlines()
    cells = [line.split("|")[2] for line in lines if line.startswith(rows)]
    assert len(cells) == len(rows)
    return re.findall(r"`(.+?)`", " ".join(cells))


def link_packages(names, folder):
    """Makes them and their requirements, and nothing else, importable from the folder."""
    pending, seen = [*names], set()
    while pending:
        if (name := canonicalize_name(pending.pop())) in seen:
            continue
        seen.add(name)
        try:
            distribution = metadata.distribution(name)
        except metadata.PackageNotFoundError:  # Such as backports.zstd on Python 3.14.
            continue
        for need in map(Requirement, distribution.requires or []):
            if not need.marker or need.marker.evaluate({"extra": ""}):
                pending.append(need.name)
        site = Path(distribution.locate_file(""))
        for entry in own_entries(distribution):
            if not (folder / entry).exists():
                (folder / entry).parent.mkdir(parents=True, exist_ok=True)
                (folder / entry).symlink_to(site / entry)
    return folder


def own_entries(distribution):
    """Its top-level files and folders. Of OpenTelemetry's shared folder, only its own parts."""
    paths = [line.split(",")[0].split("/") for line in distribution.read_text("RECORD").split()]
    return {
        Path(*parts[: 2 if parts[0] == "opentelemetry" else 1])
        for parts in paths
        if parts[0] != ".."
    }


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """A Python with no packages, and a folder of those that serving needs."""
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder / "venv", symlinks=True)
    packages = documented_packages("| `make test-gpu` | `", "| Serving")
    return folder / "venv/bin", link_packages(packages, folder / "site")


def test_the_services_run_without_the_libraries_of_files_that_they_are_not_sent(bare, tiny):
    programs, site = bare
    path = os.pathsep.join(map(str, [ROOT / "services", ROOT / "kernels", site]))
    options = {
        "program": [programs / "python", "-m", "tectum"],
        "env": os.environ | {"PYTHONPATH": path},
    }

    with serving(tiny("qwen2_5_vl"), "--kernels=reference", **options) as server:
        assert server.http.get("/version").json() == {"version": "0+unknown"}
        assert len(server.chat(user(image_part(encode(picture(0), "JPEG")))).token_ids) == 8
        for package, needing in {
            "av": user(video_part([picture(0)])),
            "pillow-heif": user(image_part(encode(CLEAN, "HEIF"))),
            "pypdfium2": user(file_part(numbered_pdf(1))),
        }.items():
            response = server.post(needing)
            assert response.status_code == 400
            assert f"needs the Python package {package}," in response.text


@pytest.mark.parametrize("model", ["qwen2.5-vl", pytest.param("qwen3.5", marks=pytest.mark.slow)])
def test_the_serving_benchmark_runs_end_to_end_at_tiny_shapes(bare, tmp_path, model):
    programs, site = bare
    video = link_packages(documented_packages("| The benchmark's video"), tmp_path)
    # The load of 9 streams is refused, which must not keep the later ones from being measured.
    arguments = f"--only {model} --smoke --seconds 0.1 --loads 2 9 prefill photos video"
    arguments += " --max-num-seqs=4 --max-queued-requests=0"
    result = subprocess.run(
        ["make", "bench-gpu", f"BIN={programs}", f"ARGS={arguments}"],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": f"{site}:{video}", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    output = result.stdout + result.stderr
    for expected in [
        r"streams: 2: [1-9]\d* tokens/s",
        r"% of the bandwidth",
        r"the load 9 failed(.|\n)*answered 429",
        r"prefill of 64 tokens: .* of the matrix rate",
        r"photos of 96x64 among 2 streams: [1-9]",
        r"videos of 2 s at 64x64 among 2 streams: [1-9]",
        r"decode \d+% .*, encoder \d+% .*, gateway \d+% .*, load \d+%",
        r"the services' log ends:(.|\n)*ready in",
        r"failed loads: 9\n",
    ]:
        assert re.search(expected, output), output
    assert result.returncode != 0
