"""Where a prompt leaves the model's thinking, and what a grammar allows before and after it."""

import numpy as np
import pytest

from tectum.decode.engine.preparation import matchers_for
from tectum.gateway.api.grpc.requests import generation_request
from tectum.gateway.api.openai.requests import ChatBody, CompletionBody
from tectum.gateway.output.reasoning import Phase
from tectum.gateway.prompt.renderer import PromptRenderer
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import RegisteredModel
from tectum.runtime.errors import InvalidRequest, StartupError
from tectum.runtime.settings import Settings
from tectum.v1 import inference_pb2 as api
from tests.support.grammars import Vocabulary
from tests.support.published import SHARED_CHECKPOINTS
from tests.support.texts import OSLO, THINKING_TEMPLATE, WEATHER_SCHEMA, xml

QUESTION = {"role": "user", "content": "What is <think>"}
YES = {"guided_choice": ["yes"]}
TOOL = {"function": {"name": "weather", "parameters": WEATHER_SCHEMA, "strict": True}}

needs_shared = pytest.mark.skipif(
    not SHARED_CHECKPOINTS.is_dir(), reason="../shared/checkpoints is missing"
)


def renderer_of(folder, **settings):
    return PromptRenderer(RegisteredModel(Checkpoint(folder)), Settings(**settings))


@pytest.fixture(scope="module")
def published(tiny):
    return renderer_of(tiny("qwen3_5"))


@pytest.fixture(scope="module")
def renderer(tiny):
    return renderer_of(tiny("qwen3_5"), chat_template=THINKING_TEMPLATE)


@pytest.fixture(scope="module")
def vocabulary(tiny):
    return Vocabulary(tiny("qwen3_5"))


def render(renderer, *messages, **fields):
    body = ChatBody(messages=[QUESTION, *messages], **fields)
    return renderer.render(body.generation_requests(), 2**18)[0]


def prompt_of(renderer, *messages, **fields):
    return renderer.detokenize(render(renderer, *messages, **fields).content.tolist())


@needs_shared
@pytest.mark.parametrize(
    ("fields", "phase"),
    [
        ({}, Phase.ANSWERING),
        ({"enable_thinking": True}, Phase.THINKING),
        ({"chat_template_kwargs": {"enable_thinking": True}}, Phase.THINKING),
        ({"reasoning_effort": "low"}, Phase.THINKING),
        ({"reasoning_effort": "none"}, Phase.ANSWERING),
        ({"add_generation_prompt": False}, Phase.UNDECIDED),
    ],
)
def test_the_published_template_opens_or_closes_the_thinking(published, fields, phase):
    assert render(published, **fields).thinking.phase is phase


@needs_shared
@pytest.mark.parametrize(
    ("begun", "phase"),
    [
        ("<think>\nLet me ", Phase.THINKING),
        ("<think>\nEasy.\n</think>\n\nIt is", Phase.ANSWERING),
        ("It is the tag <think>", Phase.ANSWERING),
    ],
)
def test_a_continued_message_may_end_inside_its_thinking(published, renderer, begun, phase):
    message = {"role": "assistant", "content": begun}
    for either in (published, renderer):
        assert render(either, message, continue_final_message=True).thinking.phase is phase


def test_a_tag_in_a_question_opens_nothing(renderer):
    assert render(renderer).thinking.phase is Phase.UNDECIDED


@needs_shared
def test_reasoning_that_is_sent_back_with_a_call_reaches_the_published_template(published):
    call = {"id": "1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    answer = {"role": "assistant", "reasoning": "I need a tool.", "tool_calls": [call]}
    prompt = prompt_of(published, answer, {"role": "tool", "content": "Wet"}, tools=[TOOL])
    assert f"<think>\nI need a tool.\n</think>\n\n{xml(*OSLO)}" in prompt


def test_a_request_overrides_the_servers_template_variables(tiny):
    flags = {"chat_template": THINKING_TEMPLATE}
    renderer = renderer_of(
        tiny("qwen3"), **flags, default_chat_template_kwargs={"enable_thinking": False}
    )
    assert render(renderer).thinking.phase is Phase.ANSWERING
    assert render(renderer, reasoning_effort="high").thinking.phase is Phase.THINKING
    with pytest.raises(StartupError, match="--default-chat-template-kwargs cannot set 'tools'"):
        renderer_of(tiny("qwen3"), **flags, default_chat_template_kwargs={"tools": []})


def test_the_flag_overrides_what_the_template_shows(tiny):
    assert not render(renderer_of(tiny("qwen3"))).thinking
    assert render(renderer_of(tiny("qwen3"), reasoning_parser="deepseek_r1")).thinking
    assert not render(renderer_of(tiny("qwen3_5"), reasoning_parser="none")).thinking


def test_a_grpc_client_that_may_not_know_of_reasoning_keeps_it_in_the_text(tiny, renderer):
    def separates(renderer, **fields):
        message = api.Message(role="user", parts=[api.Part(text="?")])
        request = generation_request(api.GenerateRequest(messages=[message], **fields))
        return bool(renderer.render([request], 1000)[0].thinking)

    qwen3 = renderer_of(tiny("qwen3"), chat_template=THINKING_TEMPLATE)
    assert not separates(qwen3)
    assert separates(qwen3, separate_reasoning=True)
    assert separates(qwen3, reasoning_effort="low")
    assert separates(qwen3, sampling=api.Sampling(thinking_token_budget=-1))
    assert separates(renderer_of(tiny("qwen3"), reasoning_parser="qwen3"))
    assert separates(renderer)
    assert not separates(renderer, separate_reasoning=False)


@pytest.mark.parametrize(
    ("fields", "answer", "wrong"),
    [
        (YES, "yes", "no"),
        ({"guided_regex": "[0-9]+"}, "12", "no"),
        ({"guided_json": WEATHER_SCHEMA}, '{"city": "Oslo"}', "no"),
        ({"tools": [TOOL], "tool_choice": "required"}, xml(*OSLO), "no"),
        ({"tools": [TOOL]}, f"Wait.\n\n{xml(*OSLO)}", xml("weather", {})),
    ],
)
def test_a_constraint_binds_only_after_the_thinking(renderer, vocabulary, fields, answer, wrong):
    def allows(text, **thinking):
        return vocabulary.allows(render(renderer, **fields, **thinking).grammar, text)

    thoughts = "Maybe <tool_call> 你好 no\n</think>\n\n"
    assert allows(thoughts + answer, enable_thinking=True)
    assert not allows(thoughts + wrong, enable_thinking=True)
    assert not allows(answer, enable_thinking=True)
    assert allows(f"<think>\n{thoughts}{answer}")
    assert not allows(f"<think>\n{thoughts}{wrong}")
    assert allows(answer)
    assert allows(answer, enable_thinking=False)
    assert not allows(thoughts + answer, enable_thinking=False)


def test_a_constraint_waits_for_an_end_tag_that_is_no_single_token(tiny):
    renderer = renderer_of(tiny("llama"), chat_template=THINKING_TEMPLATE)
    grammar = render(renderer, **YES).grammar
    vocabulary = Vocabulary(tiny("llama"))
    assert vocabulary.allows(grammar, "<think>\nHm.\n</think>\n\nyes")
    assert not vocabulary.allows(grammar, "<think>\nHm.\n</think>\n\nno")
    with pytest.raises(InvalidRequest, match="thinking_token_budget needs a token for each"):
        render(renderer, thinking_token_budget=3)


@pytest.mark.parametrize("budget", [0, 1, 37, 100_000])
@pytest.mark.parametrize(
    "fields", [{}, {"enable_thinking": True} | YES, {"tools": [TOOL]}], ids=["free", "yes", "tool"]
)
def test_the_end_of_thinking_is_forced_at_the_budget_also_after_a_failover(
    renderer, vocabulary, fields, budget
):
    grammar = render(renderer, thinking_token_budget=budget, **fields).grammar
    opening = [] if fields.get("enable_thinking") else vocabulary.ids("<think>")
    thoughts = (vocabulary.ids("a<tool_call>你<think>") * budget)[:budget]
    resumed = {0: opening + thoughts, 1: opening + thoughts[:-1]}
    spent, unspent = matchers_for(vocabulary.matcher(grammar), resumed).values()
    assert np.flatnonzero(spent.allowed_tokens()).tolist() == vocabulary.ids("</think>")
    if budget:
        assert np.flatnonzero(~unspent.allowed_tokens()).tolist() == [vocabulary.eos]


def test_a_budget_leaves_the_answer_free(renderer, vocabulary):
    grammar = render(renderer, thinking_token_budget=2).grammar
    for text in ["", "No need to <think> at all", "<think>a</think>Any </think> <|im_start|>"]:
        assert vocabulary.allows(grammar, text)


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking_token_budget": -1},
        {"thinking_token_budget": 5, "max_tokens": 5},
        {"thinking_token_budget": 5, "enable_thinking": False},
    ],
)
def test_a_budget_that_cannot_be_reached_needs_no_grammar(renderer, fields):
    assert not render(renderer, **fields).grammar


def test_a_budget_that_cannot_be_honoured_is_refused(tiny, renderer):
    with pytest.raises(InvalidRequest, match=r"thinking_token_budget needs .*--reasoning-parser"):
        render(renderer_of(tiny("qwen3")), thinking_token_budget=5)
    with pytest.raises(InvalidRequest, match="when separate_reasoning is false"):
        render(renderer, thinking_token_budget=5, separate_reasoning=False)
    with pytest.raises(InvalidRequest, match="cannot be used without messages"):
        renderer.render(
            CompletionBody(prompt="a", thinking_token_budget=5).generation_requests(), 9
        )
