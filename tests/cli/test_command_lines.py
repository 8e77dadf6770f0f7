"""vLLM's ways to write flags: a --config file, dotted options and `auto`."""

import os
import shlex
from unittest import mock

import pytest

from tectum.cli.flags import command_line, read_settings
from tectum.cli.main import build_parser, parse_arguments
from tectum.runtime.errors import StartupError
from tectum.runtime.flag_types import AUTO_LENGTH
from tectum.runtime.settings import Role, Settings
from tectum.runtime.speculative_flag import speculative_notices

PARSER = build_parser()
CONFIG = """\
# As in vLLM's documentation.
model: some/model
host: "127.0.0.1"
port: 6379
uvicorn-log-level: "info"
max_model_len: 32K
revision: 1.10
api-key: 0123
served-model-name: [no, modèle]
enforce-eager: true
trust-remote-code: true
enable-sleep-mode: false
seed:
limit-mm-per-prompt:
  image: 4
limit-mm-per-prompt.video: 1
mm-processor-kwargs: '{"max_pixels": 1000}'
lora-modules:
  - a=one
  - {name: b, path: two}
"""
FROM_CONFIG = {
    "model": "some/model",
    "port": 6379,
    "max_model_len": 32768,
    "revision": "1.10",
    "api_key": ("0123",),
    "served_model_name": ("no", "modèle"),
    "enforce_eager": True,
    "limit_mm_per_prompt": {"image": 4, "video": 1},
    "mm_processor_kwargs": {"max_pixels": 1000},
    "lora_modules": ("a=one", "b=two"),
}


def settings(line, **environment):
    with mock.patch.dict(os.environ, environment, clear=True):
        return read_settings(parse_arguments(PARSER, shlex.split(line)))


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (file := tmp_path / "c.yaml").write_text(CONFIG)
    return file


@pytest.mark.parametrize(
    ("encoding", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_config_file_gives_its_flags(config, encoding, ending):
    config.write_text(CONFIG, encoding, newline=ending)
    assert settings("serve --config c.yaml") == Settings(**FROM_CONFIG)


@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        ("other/model --port 7", {"model": "other/model", "port": 7}),
        ("--model other/model", {"model": "other/model"}),
        ("--no-enforce-eager", {"enforce_eager": False}),
        ("--api-key new", {"api_key": ("new",)}),
        ("--limit-mm-per-prompt image=9", {"limit_mm_per_prompt": {"image": 9}}),
        ("--limit-mm-per-prompt.video 0", {"limit_mm_per_prompt": {"image": 4, "video": 0}}),
    ],
)
def test_the_command_line_wins_over_the_file_which_wins_over_variables(config, flags, changes):
    for line in (f"serve {flags} --config c.yaml", f"serve --config=c.yaml {flags}"):
        given = settings(line, TECTUM_PORT="9", TECTUM_MAX_LORAS="3")
        assert given == Settings(**FROM_CONFIG | changes, max_loras=3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("host: a\nport: 70000", "c.yaml, line 2: --port is '70000': expected a whole number"),
        ("host: [a, b]", "line 1: --host takes one value, not a list"),
        ("trust-remote-code: please", "line 1: --trust-remote-code must be true or false"),
        ("enable-prefix-caching: false", "--no-enable-prefix-caching is not supported"),
        ("hf-token: hush", "--hf-token is not supported: set HF_TOKEN"),
        ("max-modle-len: 5", "--max-modle-len is not supported"),
        ("config: other.yaml", "--config is not supported"),
        ("api-key: hush hush", "line 1: --api-key is not valid"),
        ("api-key: hush\n\tport: 1", "c.yaml is not valid YAML: .*line 2"),
        ("api-key: hush: 1", "c.yaml is not valid YAML: .*line 1"),
        ("port: 1\n---\nport: 2", "expected a single document"),
        ("port: !!python/name:os.sep", "not valid YAML"),
        ("api-key:", "line 1: --api-key is empty"),
        ("", "must hold lines such as"),
        ("--port 1", "must hold lines such as"),
    ],
)
def test_a_bad_config_file_is_refused_with_the_cause_and_no_secret(config, text, message):
    config.write_text(text)
    with pytest.raises(StartupError, match=message) as refusal:
        settings("serve --config c.yaml")
    assert "hush" not in str(refusal.value)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--limit-mm-per-prompt.video 0", {"limit_mm_per_prompt": {"video": 0}}),
        (
            "--limit_mm_per_prompt.video=0 a/b --limit-mm-per-prompt.image.count 2",
            {"limit_mm_per_prompt": {"video": 0, "image": 2}, "model": "a/b"},
        ),
        (
            "--media-io-kwargs.video.num_frames -1 --media-io-kwargs.video.fps=0.5",
            {"media_io_kwargs": {"video": {"num_frames": -1, "fps": 0.5}}},
        ),
        (
            """--mm-processor-kwargs.size.longest_edge 1K --mm-processor-kwargs.do_resize false
            --mm-processor-kwargs '{"size": {"shortest_edge": 4}}'""",
            {
                "mm_processor_kwargs": {
                    "size": {"shortest_edge": 4, "longest_edge": 1024},
                    "do_resize": False,
                }
            },
        ),
        ("--max-model-len auto", {"max_model_len": AUTO_LENGTH}),
        ("--max-model-len -1", {"max_model_len": AUTO_LENGTH}),
        ("--mm-encoder-tp-mode data", {}),
        ("--root-path llm/v2/", {"root_path": "/llm/v2"}),
        ("--root-path /", {"root_path": ""}),
    ],
)
def test_a_spelling_of_vllms_gives_its_setting(flags, expected):
    assert settings(f"serve {flags}") == Settings(**expected)


def test_serve_passes_auto_on_to_decode():
    given = Settings(max_model_len=AUTO_LENGTH)
    assert settings(shlex.join(["decode", *command_line(given, Role.DECODE)])) == given


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve --config absent.yaml", r"cannot read absent.yaml: No such file.*\(--config\)"),
        ("serve --config c.yaml --config c.yaml", "takes one file"),
        ("serve --limit-mm-per-prompt.video", "--limit-mm-per-prompt.video needs a value"),
        ("serve --limit-mm-per-prompt.video --port 1", "needs a value"),
        ("serve --limit-mm-per-prompt.video many", "many.*a valid integer"),
        ("serve --media-io-kwargs..fps 1", "has an empty key"),
        ("serve --media-io-kwargs [] --media-io-kwargs.video.fps 1", "expected a JSON object"),
        ("decode --limit-mm-per-prompt.video 0", "--limit-mm-per-prompt is not supported"),
        ("serve --port.number 1", "--port.number is not supported"),
        ("serve --max-model-len -2", "from 2 to 2147483647, or auto"),
        ("serve --speculative-config ngram", "--speculative-config is 'ngram': expected a JSON"),
        ("serve --speculative-config.method off", 'method is "off", but must be ngram or none'),
        (
            "serve --speculative-config.num_speculative_tokens 33",
            "--speculative-config is .*num_speculative_tokens is 33, .* from 1 to 32",
        ),
        ("serve --speculative-config.prompt_lookup_max true", "is true, but must be a whole"),
        (
            "serve --speculative-config.prompt_lookup_min 3 "
            "--speculative-config.prompt_lookup_max 2",
            "prompt_lookup_min is 3, over prompt_lookup_max of 2",
        ),
        ("serve --root-path http://host/llm", "expected a path such as /llm"),
    ],
)
def test_a_bad_command_line_is_refused_with_the_cause(config, line, message):
    with pytest.raises(StartupError, match=message):
        settings(line)


def test_speculation_is_set_in_each_of_vllms_ways_and_reaches_decode(config):
    text = '{"method": "ngram", "num_speculative_tokens": 3}'
    expected = Settings(speculative_config={"method": "ngram", "num_speculative_tokens": 3})
    config.write_text("speculative_config:\n  method: ngram\n  num_speculative_tokens: 3")
    for line in (
        f"serve --speculative-config '{text}'",
        "serve --speculative-config.method ngram --speculative-config.num_speculative_tokens=3",
        "serve --config c.yaml",
        shlex.join(["decode", *command_line(expected, Role.DECODE)]),
    ):
        assert settings(line) == expected
    assert settings("serve", TECTUM_SPECULATIVE_CONFIG=text) == expected


@pytest.mark.parametrize(
    ("text", "notices"),
    [
        ('{"method": "ngram", "prompt_lookup_max": 4}', []),
        ('{"method": "none", "model": "a/b"}', []),
        ('{"method": "qwen3_next_mtp"}', ["the method qwen3_next_mtp is not supported, so ngram"]),
        ('{"model": "a/b"}', ["the method draft_model is not", "have no effect: model"]),
    ],
)
def test_what_speculation_leaves_undone_gets_a_notice(text, notices):
    options = settings(f"serve --speculative-config '{text}'").speculative_config
    for notice, words in zip(speculative_notices(options), notices, strict=True):
        assert words in notice


def test_every_flag_at_fault_is_named_in_one_message(config):
    config.write_text("hf-overrides: {a: 1}")
    with pytest.raises(StartupError) as refusal:
        settings(
            """serve a/b --enable-sleep-mode --hf-token hush --max-logprobs -1 -O3 --config c.yaml
            --rope-scaling.rope_type yarn --rope-scaling.factor=3
            --kv-cache-dtype fp8_e5m2 -pp 2 --quantization gguf --tool-call-parser mistral"""
        )
    assert [line.split()[0] for line in str(refusal.value).splitlines()] == [
        *("--enable-sleep-mode", "--hf-token", "--max-logprobs", "-O3", "--rope-scaling"),
        *("--hf-overrides", "--pipeline-parallel-size"),
        *("--tool-call-parser", "--quantization", "--kv-cache-dtype"),
    ]
    assert "hush" not in str(refusal.value)


@pytest.mark.parametrize(
    ("command", "dtype"),
    [("serve", "fp8"), ("decode", "fp8"), ("gateway", "auto"), ("encoder", "auto")],
)
def test_every_service_takes_the_kv_cache_dtype_and_decode_reads_it(config, command, dtype):
    config.write_text("kv-cache-dtype: fp8")
    assert settings(f"{command} --kv-cache-dtype fp8").kv_cache_dtype == dtype
    assert settings(f"{command} --config c.yaml").kv_cache_dtype == dtype
