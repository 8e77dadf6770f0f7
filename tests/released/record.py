"""Records a commit's public surface in tests/released/COMMIT/. Run by `make record-release`."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# As in tests/conftest.py, transformers needs these two to be imported before Tectum.
import torch  # noqa: F401
import torchvision  # noqa: F401

from tests.released.recordings import FOLDER
from tests.released.surface import chart, http_api, services
from tests.released.surface.http_cases import CASES
from tests.released.surface.shapes import shape
from tests.support import tiny_models, tools
from tests.support.media import user
from tests.support.released import install
from tests.support.server import serving

_SURFACE = FOLDER / "surface"


def record(commit):
    release, folder = install(commit), FOLDER / commit
    folder.mkdir(exist_ok=True)
    shutil.copyfile(release.tree / "docs/api.md", folder / "api.md")
    _record_flags(release, folder)
    _record_chart(release, folder)
    python_api = _output_of(release.python, "-P", _SURFACE / "python_api.py")
    _write(folder / "python_names.json", python_api["names"], depth=1)
    _write(folder / "protos.json", python_api["protos"], depth=2)
    # `make lint` compares with this image, so that it needs no git history.
    protos, image = release.tree / "protos", folder / "protos.binpb"
    tools.run("buf", "build", protos, "--exclude-source-info", "--output", image)
    methods = [name for name in python_api["protos"] if name.startswith("/")]
    with tempfile.TemporaryDirectory() as temporary:
        model = tiny_models.smolvlm(Path(temporary))
        flags = ["--served-model-name=tiny", "--max-model-len=2048"]
        with serving(model, *flags, program=release.tectum) as server:
            with services.second_gateway(server, model, release.tectum) as gateway:
                _record_services(server, gateway, methods, folder)
            _record_batch(release, server, folder)
            _record_bench_and_status(release, server, folder)


def _record_flags(release, folder):
    parser = folder / "parser.py"
    if not parser.exists():
        shutil.copyfile(_SURFACE / "parser.py", parser)
    source = release.tree / "services/tectum"
    flags = _output_of(release.python, "-P", _SURFACE / "flags.py", parser, source)
    _write(folder / "flag_defaults.json", flags["defaults"], depth=2)
    _write_lines(folder / "flags.jsonl", flags["cases"])


def _record_chart(release, folder):
    source, kept = release.tree / "helm/tectum", folder / "values"
    kept.mkdir(exist_ok=True)
    objects = {}
    for file in sorted([*source.glob("values*.yaml"), *release.tree.glob("k8s/examples/*.yaml")]):
        shutil.copyfile(file, kept / file.name)
        objects[file.name] = list(chart.render(source, {}, file))
    _write(folder / "chart.json", chart.survey(source) | {"files": objects}, depth=2)


def _record_services(server, gateway, methods, folder):
    answers = [case | {"observed": http_api.observe(gateway, case)} for case in CASES]
    _write_lines(folder / "http.jsonl", answers)
    described = {
        role: {
            "probes": services.probes(service),
            "methods": services.answered_methods(service, [*methods, *services.STANDARD_METHODS]),
            "metrics": services.metrics(service),
        }
        for role, service in services.endpoints(server, gateway).items()
    }
    _write(folder / "services.json", described, depth=3)


def _record_batch(release, server, folder):
    """Each half has every kind of line. The output is cut within the second half's first line."""
    greedy = {"max_tokens": 3, "temperature": 0}
    kinds = [
        ("/v1/chat/completions", greedy | {"messages": [user("Héllo")]}),
        ("/v1/completions", greedy | {"prompt": "Once upon a"}),
        ("/v1/completions", {"prompt": "Refused", "top_p": 7}),
    ]
    lines = []
    for half in ("first", "second"):
        for number, (url, body) in enumerate(kinds):
            request = {"custom_id": f"{half}-{number}", "method": "POST", "url": url, "body": body}
            lines.append(json.dumps(request, ensure_ascii=False))
        lines.append("not JSON")
    requests, results = folder / "batch_input.txt", folder / "batch_output.txt"
    requests.write_text("\n".join(lines) + "\n")
    results.unlink(missing_ok=True)
    flags = [f"--port={server.port}", "--concurrency=1"]
    subprocess.run([release.tectum, "batch", requests, results, *flags], check=True)
    written, half = results.read_bytes().splitlines(keepends=True), len(lines) // 2
    results.write_bytes(b"".join(written[:half]) + written[half][:100])


def _record_bench_and_status(release, server, folder):
    load = ["--concurrency=1,2", "--requests=2", "--output-tokens=8", "--label=released"]
    saved = f"--json={folder / 'bench.json'}"
    subprocess.run([release.tectum, "bench", f"--url={server.url}", *load, saved], check=True)
    status = _output_of(release.tectum, "status", "--json", f"--grpc-port={server.grpc_port}")
    _write(folder / "status.json", shape(status), depth=1)


def _output_of(*command):
    return json.loads(subprocess.check_output(command))


def _write_lines(file, items):
    file.write_text("".join(f"{json.dumps(item)}\n" for item in items))


def _write(file, value, depth):
    file.write_text(_indented(value, depth) + "\n")


def _indented(value, depth, margin=""):
    """JSON with one line for each item at `depth`, so that a search finds a whole fact."""
    if not (depth and value and isinstance(value, dict | list)):
        return json.dumps(value)
    inner = margin + " "
    if isinstance(value, list):
        items = [inner + _indented(item, depth - 1, inner) for item in value]
        return "[\n" + ",\n".join(items) + f"\n{margin}]"
    items = [f"{inner}{json.dumps(k)}: {_indented(v, depth - 1, inner)}" for k, v in value.items()]
    return "{\n" + ",\n".join(items) + f"\n{margin}}}"


if __name__ == "__main__":
    record(sys.argv[1])
