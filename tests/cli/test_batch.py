import json
import subprocess

import pytest

from tectum.batch.files import read_lines
from tectum.runtime.addresses import free_ports
from tests.support.media import image_part, picture, user
from tests.support.server import TECTUM, eventually


def line(custom_id, url="/v1/chat/completions", **body):
    body = {"messages": [user("Héllo")], "max_tokens": 3, "temperature": 0} | body
    return json.dumps(
        {"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False
    )


def command(folder, port, *flags):
    return [TECTUM, "batch", folder / "in.jsonl", folder / "out.jsonl", f"--port={port}", *flags]


def batch(*arguments):
    return subprocess.run(command(*arguments), capture_output=True, text=True)


def results(folder):
    return [json.loads(text) for text in (folder / "out.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("encoding", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_each_line_gets_an_answer_or_its_own_error(tiny_server, tmp_path, encoding, ending):
    lines = [
        line("text"),
        "",
        line("image", messages=[user(image_part(picture(0)))]),
        line("completion", "/v1/completions", messages=None, prompt="Once"),
        line("refused", top_p=7),
        line("text", max_tokens=4),
        line("route", "/v1/files"),
        '{"custom_id": "cut',
        "[]",
    ]
    (tmp_path / "in.jsonl").write_bytes(ending.join(lines).encode(encoding))
    assert "3 answered and 5 failed" in batch(tmp_path, tiny_server.port).stderr

    answers = {r["custom_id"]: r["response"]["body"] for r in results(tmp_path) if not r["error"]}
    assert answers.keys() == {"text", "image", "completion"}
    assert (
        answers["text"]["choices"][0]["message"]["content"]
        == tiny_server.chat(user("Héllo"), max_tokens=3).text
    )
    errors = sorted(r["error"]["message"] for r in results(tmp_path) if r["error"])
    causes = [
        "line 6: its custom_id was used on line 1",
        "line 7: it must POST",
        "line 8: it is not valid JSON",
        "line 9: it is not a JSON object",
        "top_p is 7",
    ]
    assert all(error.startswith(cause) for error, cause in zip(errors, causes, strict=True))


def test_a_line_may_name_any_route_that_answers_in_one_piece(tiny_server, tmp_path):
    bare = dict.fromkeys(("messages", "max_tokens", "temperature"))
    lines = [
        line("output", "/v1/responses", messages=None, input="Hi"),
        line("content", "/v1/messages"),
        line("input_tokens", "/v1/messages/count_tokens"),
        line("data", "/v1/embeddings", **bare, input="Hi"),
        line("results", "/v1/rerank", **bare, query="Hi", documents=["Ho"]),
        line("refused", "/v1/messages", top_p=7),
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    assert "top_p is 7" in batch(tmp_path, tiny_server.port).stderr
    answers = {r["custom_id"]: r["response"]["body"] for r in results(tmp_path) if not r["error"]}
    assert [field in body for field, body in answers.items()] == [True] * 5


@pytest.mark.parametrize("text", ["", line("a", top_p=7)])
def test_the_exit_status_says_that_nothing_was_answered(tiny_server, tmp_path, text):
    (tmp_path / "in.jsonl").write_text(text)
    assert [batch(tmp_path, tiny_server.port).returncode for _ in range(2)] == [1, 1]


def test_a_killed_run_resumes_with_no_line_lost_or_doubled(tiny_server, tmp_path):
    lines, output = (
        [line(number, max_tokens=30, ignore_eos=True) for number in range(80)],
        tmp_path / "out.jsonl",
    )
    (tmp_path / "in.jsonl").write_text("\n".join(["junk", *lines, "junk"]))
    with subprocess.Popen(command(tmp_path, tiny_server.port, "--concurrency=2")) as first:
        eventually(lambda: output.exists() and output.read_bytes().count(b"\n") > 3)
        first.kill()
    output.write_bytes(whole := output.read_bytes()[:-20])  # As if it had died in a write.
    assert whole.count(b"\n") < 80

    (tmp_path / "in.jsonl").write_text("\n".join([line("added"), "junk", *lines, "junk"]))
    for _ in range(2):
        assert batch(tmp_path, tiny_server.port).returncode == 0
        assert sorted(str(r["custom_id"]) for r in results(tmp_path)) == sorted(
            map(str, [*range(80), "added", None, None])
        )
    assert output.read_bytes().startswith(whole[: whole.rindex(b"\n")])


def test_with_no_server_nothing_is_recorded_and_with_a_model_it_runs_its_own(tiny_llama, tmp_path):
    (tmp_path / "in.jsonl").write_text(line("a"))
    (port,) = free_ports(1)
    failed = batch(tmp_path, port)
    assert (failed.returncode, "did not answer" in failed.stderr, results(tmp_path)) == (
        1,
        True,
        [],
    )
    assert "1 answered and 0 failed" in batch(tmp_path, port, f"--model={tiny_llama}").stderr


def test_an_output_file_that_holds_something_else_is_left_alone(tiny_server, tmp_path):
    for name in ("in.jsonl", "out.jsonl"):
        (tmp_path / name).write_text(line("a"))
    assert "is not a result" in batch(tmp_path, tiny_server.port).stderr
    assert (tmp_path / "out.jsonl").read_text() == line("a")


@pytest.mark.parametrize("method", ["POST ", "GET", None])
def test_a_wrong_method_is_quoted(tmp_path, method):
    request = {"custom_id": "1", "method": method, "url": "/v1/chat/completions", "body": {}}
    (file := tmp_path / "in.jsonl").write_text(json.dumps(request))
    assert next(read_lines(file)).problem == f"line 1: its method must be 'POST', not {method!r}"
