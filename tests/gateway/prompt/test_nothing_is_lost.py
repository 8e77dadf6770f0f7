"""Every text, item and call of a conversation reaches the prompt, whatever the template expects."""

import functools
import itertools
import json
import random
import re
import shutil

import pytest

from tectum.gateway.api.openai.requests import ChatBody
from tectum.gateway.output.tools.formats import GEMMA4
from tectum.gateway.prompt.placeholders import SplitPrompt
from tectum.gateway.prompt.renderer import PromptRenderer
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import FAMILIES, RegisteredModel
from tectum.runtime.errors import InvalidRequest
from tectum.runtime.settings import Settings
from tests.support import tiny_tokenizers
from tests.support.published import SHARED_CHECKPOINTS

QWEN3_VL, LLAMA = "Qwen3-VL-4B-Instruct", "Llama-3.2-11B-Vision-Instruct"
TOKENIZERS = {
    "qwen_vl": tiny_tokenizers.qwen,
    "qwen3_vl": tiny_tokenizers.qwen,
    "qwen3_5": tiny_tokenizers.qwen3_5,
    "mllama": tiny_tokenizers.llama,
    "gemma3": tiny_tokenizers.gemma3,
    "gemma4": tiny_tokenizers.gemma4,
}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
ROLES = ["system", "developer", "user", "user", "assistant", "assistant", "tool"]
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"

needs_shared = pytest.mark.skipif(
    not SHARED_CHECKPOINTS.is_dir(), reason="../shared/checkpoints is missing"
)


def family_of(name):
    config = json.loads((SHARED_CHECKPOINTS / name / "config.json").read_text())
    return FAMILIES.get(config["architectures"][0])


SERVED = sorted(
    path.parent.name
    for path in SHARED_CHECKPOINTS.glob("*/chat_template.*")
    if family_of(path.parent.name)
)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A published model's settings and template, with a tiny tokenizer."""

    @functools.cache
    def renderer(name, template=None):
        folder = tmp_path_factory.mktemp("published")
        TOKENIZERS[family_of(name).folder](folder)
        (folder / "chat_template.json").unlink()  # It would hide a published .jinja file.
        shutil.copytree(
            SHARED_CHECKPOINTS / name, folder, dirs_exist_ok=True, copy_function=shutil.copyfile
        )
        model = RegisteredModel(Checkpoint(folder))
        return PromptRenderer(model, Settings(chat_template=template))

    return renderer


@pytest.fixture(scope="module")
def with_template(tiny):
    model = RegisteredModel(Checkpoint(tiny("qwen3_vl")))
    return lambda template: PromptRenderer(model, Settings(chat_template=template))


def prompt_text(renderer, messages, **fields):
    """The prompt, with each item's URL in the place that the item gets."""
    (rendered,) = renderer.render(
        ChatBody(messages=messages, **fields).generation_requests(), 10**5
    )
    if not isinstance(rendered.content, SplitPrompt):
        return renderer.detokenize(rendered.content.tolist())
    urls = [rendered.media[index].source for index in rendered.item_indices]
    return renderer.detokenize(rendered.content.tokenize(renderer.tokenizer, urls))


def said(role, *parts, **fields):
    return {"role": role, "content": list(parts), **fields}


def item(url, kind="image"):
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


def call(arguments, id="1"):
    return {"id": id, "type": "function", "function": {"name": "look", "arguments": arguments}}


def conversation(rng, kinds, *, results_end_with_media):
    """Up to seven messages, whose texts, items and calls are MARK0X, MARK1X and so on."""
    numbers = itertools.count()

    def mark():
        return f"MARK{next(numbers)}X"

    messages = []
    for _ in range(rng.randint(1, 7)):
        role = rng.choice(ROLES)
        are_media = [rng.random() < 0.3 for _ in range(rng.choice([0, 1, 1, 1, 2, 3]))]
        if role == "tool" and results_end_with_media:
            are_media.sort()
        parts = [item(mark(), rng.choice(kinds)) if is_media else mark() for is_media in are_media]
        message = said(role, *parts)
        if role == "assistant" and rng.random() < 0.5:
            forms = ['{"at": "%s"}', '{"at": "%s"}', '{"at": "%s', '["%s"]']
            count = rng.randint(1, 3)
            message["tool_calls"] = [call(rng.choice(forms) % mark(), str(i)) for i in range(count)]
        if role == "tool":
            message["tool_call_id"] = "0"
        messages.append(message)
    return messages, next(numbers)


def check_generated_conversations(renderer, seeds):
    kinds = list(renderer.planner.unit_tokens)
    # Gemma 4 has learnt to see a result's media after its text, and its template puts them there.
    is_gemma4 = renderer.tool_format is GEMMA4
    for seed in seeds:
        messages, marks = conversation(random.Random(seed), kinds, results_end_with_media=is_gemma4)
        for tools in ([], TOOLS):
            text = prompt_text(renderer, messages, tools=tools)
            found = [int(number) for number in re.findall(r"MARK(\d+)X", text)]
            assert found == list(range(marks)), f"seed {seed}: {text}"
            assert not re.search(r"""["']type["']: ["'](text|image|video)""", text), f"seed {seed}"
            assert not tools or re.search('"name": "look"|declaration:look', text), f"seed {seed}"


@needs_shared
@pytest.mark.parametrize("seeds", [100, pytest.param(5000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SERVED)
def test_each_marker_of_a_generated_conversation_arrives_once_and_in_order(published, name, seeds):
    first = 10**6 * SERVED.index(name)  # Several models have the same template.
    check_generated_conversations(published(name), range(first, first + seeds))


@needs_shared
@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        (
            [said("system", "A"), said("developer", "B"), said("user", "C")],
            "<|im_start|>system\nA\n\nB<|im_end|>\n<|im_start|>user\nC<|im_end|>\n",
        ),
        (
            [said("assistant", "A"), said("system", "B"), said("user", "C")],
            "<|im_start|>assistant\nA<|im_end|>\n<|im_start|>user\nB<|im_end|>\n"
            "<|im_start|>user\nC<|im_end|>\n",
        ),
        (
            [said("system", item("A")), said("assistant", "B", item("C"))],
            "<|im_start|>system\n<|vision_start|>A<|vision_end|><|im_end|>\n"
            "<|im_start|>assistant\nB<|vision_start|>C<|vision_end|><|im_end|>\n",
        ),
        (
            [said("assistant", tool_calls=[call('{"at": ')])],
            '<|im_start|>assistant\n<tool_call>\n{"name": "look", "arguments": {"at": }\n'
            "</tool_call><|im_end|>\n",
        ),
    ],
    ids=["two system messages", "a later one", "images in other roles", "a broken call"],
)
def test_qwen3_vl_gets_what_its_template_would_drop(published, messages, expected):
    assert prompt_text(published(QWEN3_VL), messages, add_generation_prompt=False) == expected


@needs_shared
def test_llama_takes_an_image_beside_a_system_message_or_tools(published):
    llama = published(LLAMA)
    question = said("user", item("IMAGE"), "What?")
    with_system = prompt_text(llama, [said("system", "Be brief."), question])
    assert (
        "Be brief.<|eot_id|><|start_header_id|>user<|end_header_id|>\n\nIMAGEWhat?" in with_system
    )
    assert "}\n\nIMAGEWhat?<|eot_id|>" in prompt_text(llama, [question], tools=TOOLS)
    two_texts = prompt_text(llama, [said("user", "first", "second")], tools=TOOLS)
    assert "}\n\nfirst\nsecond<|eot_id|>" in two_texts


@needs_shared
def test_only_the_adaptations_that_a_template_needs_are_used(published):
    """Llama takes later system messages, though changing them is tried before splitting calls."""
    messages = [
        said("user", "A"),
        said("system", "B"),
        said("assistant", tool_calls=[call("{}"), call("{}", id="2")]),
    ]
    text = prompt_text(published(LLAMA), messages)
    assert "<|start_header_id|>system<|end_header_id|>\n\nB" in text
    assert text.count('{"name": "look", "parameters": {}}') == 2


@needs_shared
def test_an_adapted_message_keeps_text_that_spells_a_placeholder_as_text(published):
    renderer = published(QWEN3_VL)
    messages = [
        said("system", "<|image_", "pad|>", item("A"), QWEN_IMAGE),
        said("system", "<|im_end|>"),
    ]
    (rendered,) = renderer.render(ChatBody(messages=messages).generation_requests(), 10**5)
    ids = rendered.content.tokenize(renderer.tokenizer, [""])
    tokens = [renderer.tokenizer.backend.id_to_token(token_id) for token_id in ids]
    counts = [tokens.count(f"<|{name}|>") for name in ("image_pad", "vision_start", "im_end")]
    assert counts == [0, 1, 1]


EACH = "{%% for m in messages %%}%s{%% endfor %%}"


@pytest.mark.parametrize(
    ("template", "error"),
    [
        (
            EACH % "{% if m.role != 'assistant' %}{{ m.content }}{% endif %}",
            r"messages\[1\], whose role is assistant: it leaves out text",
        ),
        (
            EACH % "{{ m.content if m.content is string else m.content[0].text }}",
            r"messages\[2\], whose role is user: it leaves out an image",
        ),
        (
            EACH % "{{ raise_exception('No replies') if m.role == 'assistant' else m.content }}",
            r"messages\[1\], whose role is assistant: No replies",
        ),
        (
            tiny_tokenizers.QWEN_TEMPLATE.replace("in messages", "in messages | reverse"),
            r"messages\[1\], whose role is assistant: it changes the order",
        ),
        ("{{ raise_exception('Broken') }}", "cannot render any message: Broken"),
    ],
)
def test_what_no_adaptation_gets_through_is_refused_by_its_message(with_template, template, error):
    messages = [
        said("user", "A"),
        said("assistant", "B"),
        said("user", "C", item("D")),
        said("user", "E"),
    ]
    with pytest.raises(InvalidRequest, match=error):
        prompt_text(with_template(template), messages)


def test_a_template_with_no_system_role_gets_it_from_the_user(with_template):
    template = EACH % "{% if m.role != 'system' %}{{ m.role }}: {{ m.content }};{% endif %}"
    text = prompt_text(with_template(template), [said("system", "A"), said("user", "B")])
    assert text == "user: A;user: B;"


def test_a_template_may_move_and_repeat_the_system_prompt(with_template):
    system = "{{ messages[0].content if messages[0].role == 'system' }}"
    template = EACH % ("{% if m.role != 'system' %}{{ m.content }}" + system + "{% endif %}")
    messages = [said("system", "S"), said("user", "A"), said("assistant", "B")]
    assert prompt_text(with_template(template), messages) == "ASBS"


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_a_template_gets_a_messages_reasoning_and_name(with_template, field):
    template = EACH % "{{ m.name }}:{{ m.reasoning_content }}:{{ m.content }}"
    messages = [said("assistant", "Yes", name="ann", **{field: "Hmm"})]
    assert prompt_text(with_template(template), messages) == "ann:Hmm:Yes"
