"""What published chat templates tell a model of tools, their calls and their results."""

import json

import pytest

from tectum.gateway.api.openai.messages import Chat
from tectum.gateway.output.tools.formats import LLAMA, QWEN, QWEN_XML, pick_format
from tectum.gateway.prompt.chat_template import ChatTemplate
from tectum.gateway.prompt.tokenizer import ChatTokenizer
from tectum.models.loading.checkpoint import Checkpoint
from tests.support.published import SHARED_CHECKPOINTS
from tests.support.texts import WEATHER_SCHEMA, llama, qwen, xml


@pytest.mark.skipif(not SHARED_CHECKPOINTS.is_dir(), reason="../shared/checkpoints is missing")
@pytest.mark.parametrize(
    ("model", "family", "format", "call"),
    [
        ("Qwen3-VL-4B-Instruct", "qwen2", QWEN, qwen),
        ("Qwen2.5-VL-7B-Instruct", "qwen2", QWEN, qwen),  # Its template knows nothing of tools.
        ("Qwen3.5-0.8B", "qwen2", QWEN_XML, xml),
        ("Llama-3.2-11B-Vision-Instruct", "llama", LLAMA, llama),
    ],
)
def test_published_templates_show_tools_calls_and_results_as_text(
    tiny, model, family, format, call
):
    tokenizer = ChatTokenizer(Checkpoint(tiny(family)))
    folder = SHARED_CHECKPOINTS / model
    jinja = next(map(str, folder.glob("chat_template.jinja")), None)
    template = ChatTemplate(Checkpoint(folder), jinja, tokenizer, None)

    def token_ids(words):
        function = {"name": "weather", "arguments": json.dumps({"city": words})}
        messages = [
            {"role": "user", "content": "Rain?"},
            {
                "role": "assistant",
                "content": None,
                "tool_calls": [{"id": "1", "function": function}],
            },
            {"role": "tool", "tool_call_id": "1", "content": f"Wet {words}"},
        ]
        tools = [
            {
                "function": {
                    "name": "weather",
                    "description": f"Asks {words}",
                    "parameters": WEATHER_SCHEMA,
                }
            }
        ]
        return tokenizer.encode_rendered(
            template.render(Chat(messages=messages, tools=tools).conversation())
        )

    end = tokenizer.hf.eos_token
    text = tokenizer.backend.decode(token_ids(end))
    assert pick_format(None, template.tool_instructions) is format
    assert all(
        part in text for part in (f"Asks {end}", f"Wet {end}", call("weather", {"city": end}))
    )
    assert token_ids(end).count(tokenizer.hf.eos_token_id) == token_ids("x").count(
        tokenizer.hf.eos_token_id
    )
