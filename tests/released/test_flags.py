"""Each released flag, variable and `LLM` keyword is still taken, and gives the same setting."""

import subprocess

from tests.released.recordings import each_release, read
from tests.released.surface.flags import Refusal, values_of
from tests.released.surface.parser import parse
from tests.support.server import TECTUM


def problems_of(command, case, expected):
    try:
        values = values_of(parse, command, case)
    except Refusal as refusal:
        return [f"tectum {command} refuses {case}: {refusal}"]
    return [
        f"tectum {command} with {case} gives {name}={values.get(name)!r}, not {value!r}"
        for name, value in expected.items()
        if name not in values or values[name] != value
    ]


@each_release
def test_each_command_keeps_its_defaults(release):
    problems = []
    for command, defaults in read(release / "flag_defaults.json").items():
        problems += problems_of(command, {}, defaults)
    assert not problems, "\n".join(problems)


@each_release
def test_each_spelling_gives_the_same_settings(release):
    problems, cases = [], read(release / "flags.jsonl")
    for command, defaults in read(release / "flag_defaults.json").items():
        for case in cases:
            if command.split()[0] in case["commands"]:
                # `LLM` picks its own ports and key, so they never have their defaults.
                expected = case["sets"] if "keywords" in case else defaults | case["sets"]
                problems += problems_of(command, case, expected)
    assert not problems, "\n".join(problems[:20])


def test_the_command_tells_its_version():
    assert subprocess.check_output([TECTUM, "--version"], text=True).startswith("tectum ")
