import re
from dataclasses import replace

import pytest

from tectum.cli.flags import command_line, flags_of, option, read_settings, secret_variables
from tectum.cli.main import build_parser
from tectum.runtime.errors import StartupError
from tectum.runtime.settings import FLAGS, Role, Settings
from tests.support.server import ROOT


def settings(*arguments, **environment):
    return read_settings(build_parser().parse_args(arguments), environment)


@pytest.mark.parametrize(
    ("text", "count"),
    [("1048576", 2**20), ("1MiB", 2**20), ("256KiB", 2**18), ("1.5Gi", 3 * 2**29), ("2 mb", 2e6)],
)
def test_sizes_take_units(text, count):
    assert settings("serve", "--encoder-cache-bytes", text).encoder_cache_bytes == count


def test_a_flag_wins_over_its_variable_which_wins_over_the_default():
    environment = {"TECTUM_MAX_NUM_SEQS": "3", "TECTUM_PORT": "9", "TECTUM_DECODE": "a:1, b:2"}
    assert settings("decode", "m", "--port=7", **environment) == Settings(
        "m", port=7, max_num_seqs=3
    )
    assert settings("gateway", **environment).decode == ("a:1", "b:2")


@pytest.mark.parametrize(
    ("flag", "value", "expected"),
    [
        ("--encoder-cache-bytes", "lots", "a positive size"),
        ("--encoder-cache-bytes", "0", "a positive size"),
        ("--port", "70000", "from 1 to 65535"),
        ("--max-wait", "nan", "a number"),
        ("--dtype", "int4", "one of auto, bfloat16"),
        ("--mm-processor-kwargs", "[1]", "a JSON object"),
    ],
)
def test_a_bad_value_is_named_with_what_was_expected(flag, value, expected):
    with pytest.raises(StartupError, match=f"{flag} is {re.escape(repr(value))}: .*{expected}"):
        settings("serve", flag, value)


def test_a_bad_variable_is_named():
    with pytest.raises(StartupError, match="TECTUM_PORT is 'tcp://x'"):
        settings("serve", TECTUM_PORT="tcp://x")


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
        await_gateway=True,
        max_wait=0.25,
        encoder_cache_bytes=1234567,
    )
    expected = replace(Settings(given.model), **{f: getattr(given, f) for f in flags_of(role)})
    arguments = command_line(given, role)
    assert settings(role.name.lower(), *arguments, **secret_variables(given)) == expected
    assert "secret" not in " ".join(arguments)


def test_the_docs_list_every_flag():
    documented = re.findall(r"^\| `(--[\w-]+)", (ROOT / "docs/configuration.md").read_text(), re.M)
    assert sorted(documented) == sorted(map(option, FLAGS))
