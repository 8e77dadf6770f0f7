import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest

from tectum.cli.flags import command_line, flags_of, read_settings, secret_variables
from tectum.cli.main import build_parser
from tectum.runtime.errors import StartupError
from tectum.runtime.settings import FLAGS, Role, Settings
from tests.support.server import ROOT

PAGE = ROOT / "docs/configuration.md"
ROWS = re.findall(
    r"^\| `(--[\w-]+) (\S+).*?` \| (\w+).*? \| (.*?) \| (.*) \|$", PAGE.read_text(), re.M
)
PARSER = build_parser()


def settings(*arguments, **environment):
    with mock.patch.dict(os.environ, environment, clear=True):
        return read_settings(PARSER.parse_args(arguments))


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("1048576", 2**20),
        ("1MiB", 2**20),
        ("256KiB", 2**18),
        ("1.5Gi", 3 * 2**29),
        ("2 mb", 2_000_000),
        ("1k", 1000),
        ("8.2MB", 8_200_000),
    ],
)
def test_sizes_take_units(text, count):
    assert settings("serve", "--encoder-cache-bytes", text).encoder_cache_bytes == count


def test_a_flag_wins_over_its_variable_which_wins_over_the_default():
    environment = {"TECTUM_MAX_NUM_SEQS": "3", "TECTUM_PORT": "bad", "TECTUM_DECODE": "a:1, b:2"}
    assert settings("decode", "m", "--port=7", **environment) == Settings(
        "m", port=7, max_num_seqs=3
    )
    assert settings("gateway", "--port=7", **environment).decode == ("a:1", "b:2")


@pytest.mark.parametrize(
    "text", ['["https://a.io", "http://b:3000"]', "HTTPS://a.io:443/, http://b:3000"]
)
def test_origins_become_what_a_browser_sends(text):
    origins = settings("serve", TECTUM_ALLOWED_ORIGINS=text).allowed_origins
    assert origins == ["https://a.io", "http://b:3000"]


@pytest.mark.parametrize("text", ["a.io", "https://*.a.io", "https://a.io/page", "['*']"])
def test_an_origin_that_no_browser_sends_is_refused(text):
    with pytest.raises(StartupError, match="--allowed-origins is"):
        settings("serve", f"--allowed-origins={text}")


def test_only_a_variable_is_split_at_commas():
    assert settings("gateway", "--served-model-name", "a,b", "c").model_names == ("a,b", "c")
    assert settings("gateway", TECTUM_SERVED_MODEL_NAME="a,b").model_names == ("a", "b")


def test_variables_that_are_empty_misspelled_or_for_another_service_are_not_read():
    environment = {"TECTUM_PORT": "", "tectum_host": "h", "host": "h", "TECTUM_MAX_LORAS": "bad"}
    assert settings("gateway", **environment) == Settings()


def test_vllms_variable_for_the_key_is_read_unless_ours_is_set():
    assert settings("serve", VLLM_API_KEY="v", TECTUM_API_KEY="").api_key == ("v",)
    assert settings("serve", VLLM_API_KEY="v", TECTUM_API_KEY="t").api_key == ("t",)


def test_settings_made_in_code_ignore_the_environment(monkeypatch):
    monkeypatch.setenv("TECTUM_PORT", "9")
    assert Settings().port == 8000


@pytest.mark.parametrize(
    ("flag", "value", "expected"),
    [
        ("--encoder-cache-bytes", "lots", "a positive size"),
        ("--encoder-cache-bytes", "0", "a positive size"),
        ("--encoder-cache-bytes", "1,5GB", "a positive size"),
        ("--port", "70000", "from 1 to 65535"),
        ("--max-model-len", "0.001k", "a whole number from 2"),
        ("--max-wait", "nan", "a number from 0.01"),
        ("--dtype", "int4", "one of auto, bfloat16"),
        ("--mm-processor-kwargs", "[1]", "a JSON object"),
        ("--limit-mm-per-prompt", "photo=1", "image, video"),
        ("--lora-modules", "name", "NAME=PATH"),
    ],
)
def test_a_bad_value_is_named_with_what_was_expected(flag, value, expected):
    message = f"^{flag} is {re.escape(repr(value))}: expected .*{expected}"
    with pytest.raises(StartupError, match=message):
        settings("serve", flag, value)


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("TECTUM_PORT", "tcp://x", "TECTUM_PORT is 'tcp://x': expected a whole number"),
        ("TECTUM_DECODE", "a:1,b", "TECTUM_DECODE is 'b': expected HOST:PORT"),
    ],
)
def test_a_bad_variable_is_named(variable, value, message):
    with pytest.raises(StartupError, match=message):
        settings("gateway", **{variable: value})


def test_a_bad_key_is_not_quoted():
    with pytest.raises(StartupError, match="--api-key is not valid") as refusal:
        settings("serve", "--api-key=hush hush")
    assert "hush" not in str(refusal.value)


@pytest.mark.parametrize(
    "url", ["u:hush@h:1", "socks5://u:hush@h", "http://u:hush/x@h", "http://u:hush@h:70000"]
)
def test_a_bad_proxy_is_not_quoted(url):
    with pytest.raises(StartupError, match="--media-proxy is not valid: expected http") as refusal:
        settings("serve", f"--media-proxy={url}")
    assert "hush" not in str(refusal.value)


@pytest.mark.parametrize("role", Role)
def test_serve_passes_each_service_its_own_settings_unchanged(role):
    given = Settings(
        "-odd folder",
        served_model_name=("--name with spaces", "b"),
        lora_modules=("a=x=y",),
        limit_mm_per_prompt={"image": 2},
        mm_processor_kwargs={"size": {"longest_edge": 512}},
        decode=("a:1", "b:2"),
        api_key=("secret", "other"),
        media_proxy="http://user:secret@127.0.0.1:9",
        root_path="/llm",
        await_gateway=True,
        max_wait=0.25,
        encoder_cache_bytes=1234567,
    )
    own = {flag.name: getattr(given, flag.name) for flag in flags_of(role)}
    arguments = command_line(given, role)
    received = settings(role.name.lower(), *arguments, **secret_variables(given))
    assert received == replace(Settings(given.model), **own)
    assert "secret" not in " ".join(arguments)


def test_the_table_of_flags_is_what_make_generated_writes(tmp_path):
    copy = shutil.copy(PAGE, tmp_path / PAGE.name)
    subprocess.run([sys.executable, ROOT / "scripts/flag_table.py", copy], check=True)
    assert copy.read_text() == PAGE.read_text(), "run make generated"
    assert [row[0] for row in ROWS] == [flag.option for flag in FLAGS.values()]


def test_every_default_and_choice_in_the_table_is_accepted():
    for option, metavar, service, default, meaning in ROWS:
        command = "gateway" if service == "all" else service
        name = option.removeprefix("--").replace("-", "_")
        if getattr(Settings(), name) not in (None, ()):
            assert settings(command, option, default.strip("`")) == Settings(), option
        if metavar == "CHOICE":
            choices = set(re.findall("`(.+?)`", meaning))
            assert choices, option
            for choice in choices:
                assert getattr(settings(command, option, choice), name) == choice
