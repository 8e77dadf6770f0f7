"""Flags, variables and `LLM` keywords, found by offering many spellings to a release's parser.

As a script, it prints those of the Python that runs it: flags.py PARSER_FILE SOURCE_FOLDER
"""

import contextlib
import io
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import tectum

_ANY_TEXT = "some-text"
# These are offered to each flag that does not take just any text, and so is each word of its
# refusal, which names its choices and its bounds.
_VALUES = [
    *("2", "0.5", "0.0", "1,4", "true", "false", "True"),
    *("1MB", "1.5Gi", "2 mb", "256KiB", "1TiB", "32k", "32K", "1.5m", "1M"),
    *("127.0.0.1:9", "[::1]:9", "http://127.0.0.1:9/", "https://127.0.0.1:9/v1"),
    *(".", "plot.png", "plot.svg", "plot.pdf", "safetensors", "generate"),
    *("name=folder", '{"name": "name", "path": "folder"}', "image=2,video=1"),
    *('{"image": 2, "audio": 0}', '{"image": {"count": 2}}'),
]
# Pairs of distinct items, for the flags that take several.
_PAIRS = [("one", "two"), ("127.0.0.1:8", "127.0.0.1:9"), ("a=one", "b=two")]
# What a flag's name does not lead to.
_OTHER_CASES = [
    {"environment": {"VLLM_API_KEY": "one"}},
    {"environment": {"VLLM_API_KEY": "one", "TECTUM_API_KEY": "two"}},
    {"environment": {"TECTUM_HOST": "one"}, "arguments": ["--host=two"]},
    {"environment": {"TECTUM_HOST": ""}},
    {"arguments": ["some/model"]},
    {"arguments": ["--", "-model"]},
]
_OTHER_KEYWORDS = [
    {"model": "some/model"},
    {"dtype": "torch.float32"},
    {"lora_modules": {"a": "one", "b": "two"}},
    {"enforce_eager": False},
    {"max_model_len": None},
]


class Refusal(Exception):
    pass


def values_of(parse, command, case):
    """What a case gives, as JSON would hold it. `command` includes its required arguments."""
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):
            if "keywords" in case:
                values = parse(*_started_by_llm(case["keywords"]))
            else:
                arguments = [*command.split(), *case.get("arguments", [])]
                values = parse(arguments, case.get("environment", {}))
    except SystemExit:
        raise Refusal(complaint.getvalue().strip().rpartition("\n")[2]) from None
    except Exception as error:
        raise Refusal(str(error)) from error
    return json.loads(json.dumps(values, default=str))


def _started_by_llm(keywords):
    """The arguments and the variables of the server that `LLM` would start."""
    llm = tectum.LLM  # Imported before Popen is replaced.
    with (
        mock.patch("subprocess.Popen", side_effect=InterruptedError) as popen,
        contextlib.suppress(InterruptedError),
    ):
        llm(**keywords)
    command = popen.call_args.args[0]
    return command[command.index("serve") :], popen.call_args.kwargs["env"]


class _Survey:
    """The cases that one command accepts, each with the values that it changes."""

    def __init__(self, parse, name):
        self._parse, self.command, self.cases = parse, name, []
        for required in ("first", "second"):
            if self._attempt({}) is None:
                self.command += f" {required}"
        self._defaults = self._attempt({})

    def defaults(self):
        names = {name for case in self.cases for name in case["sets"]}
        names |= {name for name, value in self._defaults.items() if value in ("first", "second")}
        return {name: self._defaults[name] for name in sorted(names)}

    def offer(self, case):
        sets = self._changes(case)
        if sets is not None:
            self.cases.append(case | {"sets": sets})
        return sets

    def offer_keywords(self, keywords):
        values = self._attempt({"keywords": keywords})
        if values is not None:
            # `LLM` picks its own ports and key, so only the named values are compared.
            sets = {name: values[name] for name in keywords if name in values}
            self.cases.append({"keywords": keywords, "sets": sets})

    def offer_flag(self, flag):
        name = flag.lstrip("-").replace("-", "_")
        is_bare = self.offer({"arguments": [flag]}) is not None
        if is_bare and self.command == "serve":
            self.offer_keywords({name: True})
        accepted = {}
        for text in self._texts_for(flag):
            sets = self.offer({"arguments": [f"{flag}={text}"]})
            if sets is not None:
                accepted[text] = sets
        if not accepted:
            return

        example = max(accepted, key=lambda text: bool(accepted[text]))
        if not is_bare:
            self.offer({"arguments": [flag, example]})
        if not flag.startswith("--"):
            return
        if "_" in name:
            self.offer({"arguments": [f"--{name}={example}"]})
        variable = f"TECTUM_{name.upper()}"
        if self._changes({"environment": {variable: example}}):
            for text in accepted:
                self.offer({"environment": {variable: text}})
        if self.command == "serve":
            value = accepted[example].get(name, example)
            self.offer_keywords({name: example if isinstance(value, list) else value})
        self._offer_several(flag, name, variable)

    def _offer_several(self, flag, name, variable):
        for one, two in _PAIRS:
            repeated = {"arguments": [flag, one, flag, two]}
            sets = self._changes(repeated)
            if sets and sets != self._changes({"arguments": [flag, two]}):
                for case in [
                    repeated,
                    {"arguments": [flag, one, two]},
                    {"environment": {variable: f"{one},{two}"}},
                    {"environment": {variable: f"{one}, {two}"}},
                ]:
                    if self._changes(case) == sets:
                        self.offer(case)
                keywords = {name: [one, two]}
                if self.command == "serve" and self._gives(keywords, sets):
                    self.offer_keywords(keywords)
                return

    def _gives(self, keywords, sets):
        values = self._attempt({"keywords": keywords}) or {}
        return all(values.get(name) == value for name, value in sets.items())

    def _texts_for(self, flag):
        try:
            values_of(self._parse, self.command, {"arguments": [f"{flag}={_ANY_TEXT}"]})
        except Refusal as refusal:
            words = re.findall(r"\w[\w.+-]*", str(refusal))
            return list(dict.fromkeys([*_VALUES, *words]))
        return [_ANY_TEXT]

    def _changes(self, case):
        values = self._attempt(case)
        # argparse takes an unknown --flag=value for MODEL if the value has a space.
        if values is None or re.match("-.*=", values.get("model") or ""):
            return None
        return {name: value for name, value in values.items() if value != self._defaults[name]}

    def _attempt(self, case):
        try:
            return values_of(self._parse, self.command, case)
        except Refusal:
            return None


def _help(*command):
    program = [sys.executable, "-P", "-m", "tectum"]
    return subprocess.check_output([*program, *command, "--help"], text=True)


def _survey_commands(parse, source):
    # The help leaves out vLLM's flags and the short ones, so the source is searched too.
    code = "".join(file.read_text() for file in source.rglob("*.py"))
    quoted = re.findall(r'"(--?[a-z][a-z-]*)"', code)
    defaults, commands_by_case = {}, {}
    for name in re.findall(r"^ {4}(\w+)", _help(), re.M):
        survey = _Survey(parse, name)
        flags = {*quoted, *re.findall(r"--[a-z][a-z-]*", _help(name))}
        for flag in sorted(flags - {"-h", "--help"}):
            survey.offer_flag(flag)
        for case in _OTHER_CASES:
            survey.offer(case)
        if name == "serve":
            for keywords in _OTHER_KEYWORDS:
                survey.offer_keywords(keywords)
        defaults[survey.command] = survey.defaults()
        for case in survey.cases:
            commands_by_case.setdefault(json.dumps(case), []).append(name)
    cases = [json.loads(case) | {"commands": names} for case, names in commands_by_case.items()]
    return {"defaults": defaults, "cases": cases}


if __name__ == "__main__":
    print(json.dumps(_survey_commands(runpy.run_path(sys.argv[1])["parse"], Path(sys.argv[2]))))
