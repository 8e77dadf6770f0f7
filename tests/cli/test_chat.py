import json
import os
import pty
import subprocess

import pytest

from tectum.cli.console import printable
from tests.support.media import clip, encode, image_part, picture, user, video_part
from tests.support.pdfs import file_part, numbered_pdf
from tests.support.server import TECTUM


def chat_command(port, *arguments, typed=""):
    command = [TECTUM, "chat", f"--grpc-port={port}", *arguments]
    return subprocess.run(command, input=typed, capture_output=True, text=True)


def test_the_chat_command_prints_the_answer(tiny_server, tmp_path):
    (tmp_path / "a.png").write_bytes(image := encode(picture(0)))
    (tmp_path / "b.mp4").write_bytes(video := clip([picture(1)]))
    files = ["--video", tmp_path / "b.mp4", "--image", tmp_path / "a.png"]
    result = chat_command(tiny_server.grpc_port, *files, "--max-tokens=8", "What?")
    expected = tiny_server.chat(user(video_part(video), image_part(image), "What?")).text
    assert (result.returncode, result.stdout) == (0, printable(expected.lstrip()) + "\n")


def test_the_chat_command_explains_its_failures(tiny_server):
    for port, arguments, cause in [
        (tiny_server.grpc_port, ["--image=missing.png"], "cannot read --image missing.png"),
        (tiny_server.grpc_port, [f"--image={__file__}"], "INVALID_ARGUMENT: media item 1"),
        (tiny_server.port, [], "Is `tectum serve` running"),
    ]:
        result = chat_command(port, *arguments, "What?")
        assert result.returncode == 1
        assert cause in result.stderr
        assert "Traceback" not in result.stderr


def test_a_conversation_keeps_its_turns_and_files_and_outlives_a_bad_turn(tiny_server, tmp_path):
    (tmp_path / "a b.pdf").write_bytes(pdf := numbered_pdf(3))
    lines = [f"/pdf '{tmp_path}/a b.pdf'", "What?", "", f"/image {__file__}", "Bad?", "Why?"]
    flags = ["--max-tokens=8", "--pages=2", "--system=Be brief.", "--model=tiny"]
    result = chat_command(
        tiny_server.grpc_port, *flags, typed="\n".join([*lines, "/clear", "Why?"])
    )

    system = {"role": "system", "content": "Be brief."}
    history = [system, user(file_part(pdf, pages=2), "What?")]
    first = tiny_server.chat(*history).text
    second = tiny_server.chat(*history, {"role": "assistant", "content": first}, user("Why?")).text
    afresh = tiny_server.chat(system, user("Why?")).text
    assert second != afresh
    shown = [printable(text.lstrip()) + "\n" for text in (first, second, afresh)]
    assert result.stdout == "".join(shown)
    assert (result.returncode, "INVALID_ARGUMENT: media item 2" in result.stderr) == (1, True)


def test_on_a_terminal_it_says_how_to_go_on_and_ends_at_ctrl_d(tiny_server):
    ours, theirs = pty.openpty()
    command = [TECTUM, "chat", f"--grpc-port={tiny_server.grpc_port}", "--max-tokens=8", "-i", "Hi"]
    os.write(ours, b"More\n\x04")
    result = subprocess.run(command, stdin=theirs, capture_output=True, text=True)
    os.close(ours)
    os.close(theirs)
    assert (result.returncode, "/image FILE" in result.stderr) == (0, True)
    assert result.stderr.count("the answer was cut after 8 tokens") == 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_schema_binds_the_answer_and_json_that_is_cut_is_a_failure(
    tiny_server, tmp_path, encoding
):
    schema = {"properties": {"wet": {"type": "boolean"}}, "required": ["wet"], "type": "object"}
    (file := tmp_path / "schema.json").write_text(json.dumps(schema), encoding)
    whole = chat_command(tiny_server.grpc_port, f"--schema={file}", "Wet?")
    assert list(json.loads(whole.stdout)) == ["wet"]
    cut = chat_command(tiny_server.grpc_port, "--schema", json.dumps(schema), "--max-tokens=2", "?")
    assert (cut.returncode, "cut after 2 tokens (--max-tokens)" in cut.stderr) == (1, True)


def test_a_character_that_the_locale_lacks_is_escaped(tiny_server, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    result = chat_command(tiny_server.grpc_port, '--schema={"const": "Köln"}', "Where?")
    assert (result.returncode, result.stdout) == (0, '"K\\xf6ln"\n')


@pytest.mark.parametrize("command", ["chat", "batch", "status"])
def test_a_command_that_connects_does_not_say_that_it_listens(command):
    help = subprocess.check_output([TECTUM, command, "--help"], text=True)
    assert ("the server's name or address" in help, "listen" in help) == (True, False)
