"""`tectum batch` on a folder."""

import csv
import json
import os
import subprocess

import pytest

from tectum.batch.table import FileResult, write_table
from tests.support.media import clip, encode, picture, user
from tests.support.pdfs import file_part, numbered_pdf
from tests.support.server import TECTUM

SCHEMA = {
    "type": "object",
    "properties": {"paid": {"type": "boolean"}, "file": {"enum": ["=1+1"]}},
    "required": ["paid", "file"],
}


@pytest.fixture
def batch(tiny_server, tmp_path):
    def run(*arguments):
        command = [TECTUM, "batch", f"--port={tiny_server.port}", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return run


def rows_of(file):
    with file.open(encoding="utf-8-sig", newline="") as table:
        return list(csv.DictReader(table))


def test_each_file_has_a_row_with_its_answer_or_its_error(batch, tmp_path):
    frames = [picture(3), picture(4)]
    files = {
        "in/b.PDF": numbered_pdf(2),
        "in/a.png": encode(picture(0)),
        "in/copy of a.png": encode(picture(0)),
        "in/moving.gif": encode(frames[0], "GIF", save_all=True, append_images=frames[1:]),
        "in/no suffix": clip([picture(1)]),
        "in/.DS_Store": b"?",
        "in/year/broken.pdf": numbered_pdf(2)[:300],
        "in/year/huge.jpg": bytes(20 * 2**20),
        "in/year/note.txt": "Bezahlt: ja, größtenteils".encode(),
        "in/schema.json": json.dumps(SCHEMA).encode(),
    }
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    os.mkfifo(tmp_path / "in/pipe")
    (tmp_path / "in/year/up").symlink_to("..")

    for _ in range(2):  # The table and its record are in the folder, and are no inputs.
        result = batch("in", "in/table.csv", "--schema=in/schema.json", "--prompt=Is it paid?")
        assert (result.returncode, "6 answered and 3 failed" in result.stderr) == (0, True)
    rows = {row["file"].removeprefix("in/"): row for row in rows_of(tmp_path / "in/table.csv")}
    assert list(rows)[:6] == ["a.png", "b.PDF", "copy of a.png", "moving.gif", "no suffix", "pipe"]
    assert list(rows["a.png"]) == ["file", "paid", "answer.file", "warning", "error"]
    assert "cut short" in rows.pop("year/broken.pdf")["error"]
    assert "--max-request-bytes" in rows.pop("year/huge.jpg")["error"]
    assert "not a regular file" in rows.pop("pipe")["error"]
    assert "only the first frame" in rows["moving.gif"]["warning"]
    assert {(row["answer.file"], row["error"]) for row in rows.values()} == {("'=1+1", "")}
    assert {row["paid"] for row in rows.values()} <= {"true", "false"}


def test_running_again_asks_only_about_what_is_new_changed_or_failed(batch, tiny_server, tmp_path):
    def asked(*flags):
        with tiny_server.counting() as rise:
            batch(*flags, "--prompt=What?", "--pages=2", "--max-tokens=8", *names, "out.jsonl")
        rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
        assert [row["file"] for row in rows] == names
        return rise["tectum_choices_finished_total:length"], rows

    names = ["b.pdf", "a.pdf", "c.png"]
    for name, data in zip(
        names, (numbered_pdf(2), numbered_pdf(1), encode(picture(0))), strict=True
    ):
        (tmp_path / name).write_bytes(data)
    count, (first, second, _) = asked()
    expected = tiny_server.chat(user(file_part(numbered_pdf(2), pages=2), "What?")).text.strip()
    assert (count, first["answer"], "cut after 8" in first["warning"]) == (2, expected, True)
    assert "asks for page 2, but the last is 1" in second["error"]
    (tmp_path / "a.pdf").write_bytes(numbered_pdf(3))
    assert asked()[0] == 1
    assert asked()[0] == 0
    assert asked('--extra-body={"seed": 1}')[0] == 3


def test_json_that_was_cut_is_an_error_and_nothing_answered_is_a_failure(batch, tmp_path):
    picture(0).save(tmp_path / "a.png")
    result = batch("a.png", "out.csv", "--schema", json.dumps(SCHEMA), "--max-tokens=2")
    (row,) = rows_of(tmp_path / "out.csv")
    assert (result.returncode, row["paid"]) == (1, "")
    assert row["error"] == "the answer was cut after 2 tokens (--max-tokens)"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["a.pdf", "mine.csv", "--prompt=?"], "mine.csv exists and mine.csv.results does not"),
        (["mine.csv", "a.pdf", "--prompt=?"], "a.pdf must end in .csv or .jsonl"),
        (["a.pdf", "out.csv"], "say what to ask with --prompt or --schema"),
        (["b.pdf", "out.csv", "--prompt=?"], "No such file or directory: 'b.pdf'"),
        (["a.pdf", "out.csv", "--prompt=?", "--pages=0"], "--pages is '0'"),
        (["a.pdf", "out.csv", "--schema={'a': 1}"], "is not valid JSON"),
    ],
)
def test_a_mistaken_command_names_its_cause_and_touches_no_file(batch, tmp_path, arguments, cause):
    files = {"a.pdf": "mine", "mine.csv": "mine too"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    result = batch(*arguments)
    assert (result.returncode, cause in result.stderr) == (1, True), result.stderr
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == files


def test_no_cell_is_a_formula_and_numbers_stay_numbers(tmp_path):
    formulas = ["=A1", "+1", "-1+2", "@SUM(1)", "\t=A1", "\r\n =A1", "\N{FULLWIDTH EQUALS SIGN}A1"]
    plain = ["a;=A1", 'say "hi",\nthen', "Köln 北", "1-2"]
    rows = [(text, FileResult({"=name": text, "total": -1.5})) for text in formulas + plain]
    write_table(tmp_path / "t.csv", rows, ())
    with (tmp_path / "t.csv").open(encoding="utf-8-sig", newline="") as table:
        heading, *cells = csv.reader(table, quoting=csv.QUOTE_NONNUMERIC)
    assert heading == ["file", "'=name", "total", "warning", "error"]
    shown = [f"'{text}" for text in formulas] + plain
    assert cells == [[text, text, -1.5, "", ""] for text in shown]
