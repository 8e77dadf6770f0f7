import os
import subprocess

import pytest

from tectum.runtime.addresses import free_ports
from tectum.runtime.settings import DEFAULT_MODEL
from tests.support.media import user
from tests.support.server import TECTUM, Server

IDLE = """--skip-mm-profiling --trust-remote-code --enable-chunked-prefill --enable-prefix-caching
    --enforce-eager --enable-lora --enable-auto-tool-choice"""


def test_a_vllm_command_line_starts_as_it_is(tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{{ greeting }} {{ messages[0].content }}")
    (config := tmp_path / "vllm.yaml").write_text("root-path: /llm\nmax-model-len: auto\n")
    flags = f"""--revision main --download-dir {tmp_path} --chat-template {template} --seed 7
        --config {config} --kv_cache_memory_bytes 23MiB --mm-encoder-tp-mode data
        --max-lora-rank 16 --tool-call-parser hermes --cpu-offload-gb 0 -tp 1
        --uvicorn-log-level warning --limit-mm-per-prompt.video 0
        --gpu-memory-utilization 0.9 --served-model-name a b {IDLE}"""
    environment = os.environ | {"VLLM_CPU_KVCACHE_SPACE": "4"}
    with Server("serve", f"--model={DEFAULT_MODEL}", *flags.split(), env=environment) as server:
        server.wait_until_ready()
        answer = server.chat(user("there"), model="b", chat_template_kwargs={"greeting": "Hi"})
        assert (
            server.http.post("/detokenize", json={"tokens": answer.prompt_token_ids}).json()[
                "prompt"
            ]
            == "Hi there"
        )
        # A block of 16 tokens takes 360 KiB, so the cache has 65 of them.
        assert server.http.get("/llm/v1/models/a").json()["max_model_len"] == 65 * 16
        for name in [
            *IDLE.split(),
            "--uvicorn-log-level",
            "--cpu-offload-gb",
            "--mm-encoder-tp-mode",
            "VLLM_CPU_KVCACHE_SPACE",
        ]:
            assert server.log.count(name) == 1
    assert any(tmp_path.glob("models--*/snapshots/*/model.safetensors"))


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ("--cpu-offload-gb 4", {}, "--cpu-offload-gb is '4', but only 0 is supported"),
        ("--hf-overrides {}", {}, "--hf-overrides is not supported: edit config.json"),
        ("--enable-sleep-mode", {}, "--enable-sleep-mode is not supported: leave it out"),
        ("--lora-modules a=x a=y", {}, "'a', which is already taken"),
        (
            "",
            {"VLLM_USE_MODELSCOPE": "True"},
            "VLLM_USE_MODELSCOPE is not supported: download the model",
        ),
    ],
)
def test_what_is_not_supported_is_named_with_what_to_do(arguments, variables, message):
    ports = map("{}={}".format, ("--port", "--grpc-port"), free_ports(2))
    command = [TECTUM, "serve", DEFAULT_MODEL, *ports, *arguments.split()]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert (result.returncode, message in result.stderr) == (1, True), result.stderr


def test_an_unknown_flag_whose_value_has_a_space_is_not_taken_for_the_model():
    command = [TECTUM, "serve", '--hf-overrides={"a": 1}']
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert "--hf-overrides is not supported" in result.stderr
