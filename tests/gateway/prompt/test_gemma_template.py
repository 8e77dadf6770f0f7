"""What Gemma 4 is shown of tools, calls and their results, through both published templates."""

import json

import pytest
import transformers

from tectum.gateway.api.openai.requests import ChatBody
from tectum.gateway.prompt import gemma_template
from tectum.gateway.prompt.renderer import PromptRenderer
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import RegisteredModel
from tectum.runtime.settings import Settings
from tests.support.published import SHARED_CHECKPOINTS

pytestmark = pytest.mark.skipif(
    not SHARED_CHECKPOINTS.is_dir(), reason="../shared/checkpoints is missing"
)

QUESTION = {"role": "user", "content": "Is it wet?"}
CITY = {"type": "string", "description": "Where."}


def tool(**properties):
    parameters = {"type": "object", "properties": properties}
    function = {"name": "weather", "description": "Looks.", "parameters": parameters}
    return {"type": "function", "function": function}


def round_of_calls(arguments, **fields):
    calls = [
        {"id": name, "type": "function", "function": {"name": name, "arguments": arguments}}
        for name in ("weather", "time")
    ]
    results = [
        {"role": "tool", "tool_call_id": name, "content": f"The {name}."}
        for name in ("time", "weather")
    ]
    return [{"role": "assistant", "content": "", "tool_calls": calls} | fields, *results]


@pytest.fixture(scope="module", params=["gemma-4-E2B-it", "gemma-4-26B-A4B-it"])
def source(request):
    return (SHARED_CHECKPOINTS / request.param / "chat_template.jinja").read_text()


@pytest.fixture(scope="module")
def render(tiny, source):
    model = RegisteredModel(Checkpoint(tiny("gemma4")))
    renderer = PromptRenderer(model, Settings(chat_template=source))

    def render(messages, **fields):
        body = ChatBody(messages=messages, **fields)
        return renderer.render(body.generation_requests(), 10**5)[0].content.tolist()

    render.text = lambda *arguments, **fields: renderer.detokenize(render(*arguments, **fields))
    render.id_of = renderer.tokenizer.backend.token_to_id
    return render


@pytest.mark.parametrize("thinks", [False, True])
def test_an_ordinary_conversation_is_what_transformers_renders(tiny, source, render, thinks):
    def conversation(arguments):
        answer = {"role": "assistant", "content": "Yes."}
        return [QUESTION, *round_of_calls(arguments), answer, QUESTION, *round_of_calls(arguments)]

    arguments, tools = {"city": "Oslo", "days": [1, 2]}, [tool(city=CITY)]
    theirs = transformers.AutoTokenizer.from_pretrained(tiny("gemma4")).apply_chat_template(
        conversation(arguments),
        tools=tools,
        chat_template=source,
        add_generation_prompt=True,
        enable_thinking=thinks,
    )
    ours = render(conversation(json.dumps(arguments)), tools=tools, enable_thinking=thinks)
    assert ours == theirs["input_ids"]


def test_text_beside_calls_stays_before_them_and_the_turn_goes_on(render):
    calls = round_of_calls("{}", content="Let me look.", reasoning="Hm.")
    text = render.text([QUESTION, *calls], tools=[tool()])
    step = text.rpartition("<|turn>model\n")[2]
    assert step.startswith("<|channel>thought\nHm.\n<channel|>Let me look.<|tool_call>call:weather")
    assert "<turn|>" not in step


def test_every_keyword_of_a_schema_reaches_the_model(render):
    properties = {
        "days": {"type": "integer", "enum": [3, 7], "default": 3},
        "type": {"type": ["string", "null"], "pattern": "^rain"},
        "when": {"anyOf": [{"type": "string", "format": "date"}, {"type": "number"}]},
    }
    text = render.text([QUESTION], tools=[tool(**properties)])
    for shown in ('"enum": [3, 7]', '"default": 3', "type:{", '"^rain"', "nullable:true", '"date"'):
        assert shown in text


def test_a_clients_text_never_becomes_one_of_the_tags(render):
    def tags_with(text):
        calls = round_of_calls(json.dumps({text: text}), content=text)
        messages = [{"role": "user", "content": text}, *calls]
        ids = render(messages, tools=[tool(city=CITY | {"description": text})])
        return [ids.count(render.id_of(tag)) for tag in tags]

    tags = ["<|tool_call>", '<|"|>', "<|channel>", "<channel|>", "<turn|>", "<tool_response|>"]
    assert tags_with(" ".join(tags)) == tags_with("plain")


def test_the_templates_searches_stop_at_what_they_find(source):
    """Otherwise its time grows with the square of the messages."""
    changed = gemma_template.in_linear_time(source)

    def added(text):
        return changed.count(text) - source.count(text)

    assert added("{%- break -%}") == source.count(" in range(loop.index0")
    assert added("for tc in []") == 1
