"""Today's commands read the files that a release wrote, and write the same fields."""

import json
import shutil
import subprocess

from tests.released.recordings import each_release, lost, read
from tests.released.surface.shapes import shape
from tests.support.server import TECTUM, eventually


def tectum(*arguments):
    result = subprocess.run([TECTUM, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@each_release
def test_a_half_finished_batch_resumes_with_no_line_lost_or_redone(release, tiny_server, tmp_path):
    output = shutil.copyfile(release / "batch_output.txt", tmp_path / "out.jsonl")
    *finished, torn = output.read_text().split("\n")
    assert torn
    with tiny_server.counting() as rise:
        tectum("batch", release / "batch_input.txt", output, f"--port={tiny_server.port}")
        eventually(lambda: not tiny_server.open_calls())

    lines = output.read_text().splitlines()
    assert lines[: len(finished)] == finished
    old = [json.loads(line) for line in finished]
    new = [json.loads(line) for line in lines[len(finished) :]]
    answered = {result["custom_id"] for result in new if not result["error"]}
    failed = {result["custom_id"] for result in new if result["error"]}
    assert (len(new), answered, failed) == (4, {"second-0", "second-1"}, {"second-2", None})
    assert rise["tectum_requests_ended_total:OK"] == len(answered)
    assert lost(shape(old), shape(new)) == []


@each_release
def test_a_saved_benchmark_is_compared_with_a_new_one(release, tiny_server, tmp_path):
    old, new = release / "bench.json", tmp_path / "new.json"
    load = ["--concurrency=1,2", "--requests=2", "--output-tokens=8", "--label=today"]
    tectum("bench", f"--url={tiny_server.url}", *load, f"--json={new}")
    report = tectum("bench", "--compare", old, new)
    before, after = report.split("today: ")
    assert before.startswith("released: ")
    assert f"{read(old)['levels'][0]['mean_prompt_tokens']:.3g}" in before
    assert "2 (1.00x)" in after  # The requests that were answered.
    assert "differ" not in after
    assert lost(list(read(old)), list(read(new))) == []
    assert lost(list(read(old)["levels"][0]), list(read(new)["levels"][0])) == []


@each_release
def test_the_status_keeps_its_json_fields(release, tiny_server):
    status = json.loads(tectum("status", "--json", f"--grpc-port={tiny_server.grpc_port}"))
    assert lost(read(release / "status.json"), shape(status)) == []
