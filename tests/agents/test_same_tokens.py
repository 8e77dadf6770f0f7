"""One conversation, written for each API, gives the same prompt and the same answer."""

import base64

import pytest

from tectum import Client, Image, SamplingParams, Video
from tectum.runtime.access import tenant_of
from tests.support.forked import serving_forked
from tests.support.media import clip, data_url, encode, picture
from tests.support.pdfs import file_part, numbered_pdf
from tests.support.tiny_tokenizers import QWEN_TEMPLATE

PHOTO, SCREEN, VIDEO, PDF = (
    encode(picture(0)),
    encode(picture(1)),
    clip([picture(2)]),
    numbered_pdf(2),
)
TOOL = {"name": "look", "description": "Look.", "parameters": {"properties": {"at": {}}}}
CALLS = {"call_1": '{"at": "écran"}', "call_2": "{}"}
COMMON = {"temperature": 0, "mm_processor_kwargs": {"max_pixels": 96 * 96}}
OVER_HTTP = COMMON | {"return_token_ids": True, "ignore_eos": True}


def chat_messages():
    image = {"type": "image_url", "image_url": data_url(PHOTO)}
    video = {"type": "video_url", "video_url": data_url(VIDEO)}
    calls = [{"id": id, "function": {"name": "look", "arguments": CALLS[id]}} for id in CALLS]
    screen = {"type": "image_url", "image_url": data_url(SCREEN)}
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [image, video, file_part(PDF, pages="2"), "What is <think>?"]},
        {"role": "assistant", "reasoning": "Hm.", "content": "Looking.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call_1", "content": ["Here:", screen]},
        {"role": "tool", "tool_call_id": "call_2", "content": "Nothing."},
        {"role": "user", "content": "And?"},
    ]


def responses_body():
    def text(words, kind="input_text"):
        return {"type": kind, "text": words}

    question = [
        {"type": "input_image", "image_url": data_url(PHOTO), "detail": "auto"},
        {"type": "input_video", "video_url": data_url(VIDEO)},
        {"type": "input_file", "file_data": data_url(PDF), "filename": "a.pdf", "pages": [2]},
        text("What is <think>?"),
    ]
    screen = [text("Here:"), {"type": "input_image", "image_url": data_url(SCREEN)}]
    call = {"type": "function_call", "name": "look", "status": "completed"}
    items = [
        {"role": "user", "content": question},
        {"type": "reasoning", "id": "r", "summary": [], "content": [text("Hm.", "reasoning_text")]},
        {"type": "message", "role": "assistant", "content": [text("Looking.", "output_text")]},
        *(call | {"call_id": id, "arguments": CALLS[id]} for id in CALLS),
        {"type": "function_call_output", "call_id": "call_1", "output": screen},
        {"type": "function_call_output", "call_id": "call_2", "output": "Nothing."},
        {"role": "user", "content": "And?"},
    ]
    return {"instructions": "Be brief.", "input": items, "tools": [{"type": "function", **TOOL}]}


def messages_body():
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    def block(kind, data):
        return {"type": kind, "source": {"type": "base64", "data": base64.b64encode(data).decode()}}

    question = [block("image", PHOTO), block("video", VIDEO), block("document", PDF) | {"pages": 2}]
    answer = [
        {"type": "thinking", "thinking": "Hm.", "signature": "s"},
        text("Looking."),
        {"type": "tool_use", "id": "call_1", "name": "look", "input": {"at": "écran"}},
        {"type": "tool_use", "id": "call_2", "name": "look", "input": {}},
    ]
    screen = [text("Here:"), block("image", SCREEN)]
    results = [
        {"type": "tool_result", "tool_use_id": "call_1", "content": screen},
        {"type": "tool_result", "tool_use_id": "call_2", "content": "Nothing."},
    ]
    messages = [
        {"role": "user", "content": [*question, text("What is <think>?")]},
        {"role": "assistant", "content": answer},
        {"role": "user", "content": [*results, text("And?")]},
    ]
    tool = {"name": "look", "description": "Look.", "input_schema": TOOL["parameters"]}
    return {"system": [text("Be brief.")], "messages": messages, "tools": [tool]}


@pytest.fixture(scope="module")
def server(tiny):
    # This template shows the reasoning of every turn, so that losing it would change the prompt.
    template = QWEN_TEMPLATE + "{% for m in messages %}{{ m.reasoning_content }}{% endfor %}"
    flags = [f"--chat-template={template}", "--max-model-len=4096"]
    with serving_forked(tiny("qwen3_5"), *flags) as server:
        yield server


def tokens(server, route, body, salt):
    response = server.http.post(route, json=OVER_HTTP | body | {"cache_salt": salt})
    assert response.status_code == 200, response.text
    (answer,) = response.json().get("choices", [response.json()])
    return answer["prompt_token_ids"], answer["token_ids"]


def test_chat_responses_messages_and_grpc_give_the_same_tokens(server):
    tools = [{"type": "function", "function": TOOL}]
    chat = {"messages": chat_messages(), "tools": tools, "max_tokens": 12}
    expected = tokens(server, "/v1/chat/completions", chat, "chat")
    assert len(set(expected[1])) > 1
    responses = responses_body() | {"max_output_tokens": 12}
    assert tokens(server, "/v1/responses", responses, "responses") == expected
    assert tokens(server, "/v1/messages", messages_body() | {"max_tokens": 12}, "") == expected

    messages = chat_messages()
    messages[1]["content"][:2] = [Image(PHOTO), Video(VIDEO)]
    sampling = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)
    with Client(server.address) as client:
        kwargs = COMMON["mm_processor_kwargs"]
        output = client.chat(messages, sampling, tools=tools, mm_processor_kwargs=kwargs)
    assert (output.prompt_token_ids, output.outputs[0].token_ids) == expected


def test_anthropics_last_assistant_message_is_continued(server):
    messages = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because"}]
    body = {"messages": messages, "max_tokens": 4}
    continued = tokens(server, "/v1/chat/completions", body | {"continue_final_message": True}, "")
    assert tokens(server, "/v1/messages", body, "") == continued


def test_a_text_document_and_its_title_reach_the_model(server):
    source = {"type": "text", "media_type": "text/plain", "data": "Due: 5"}
    document = {"type": "document", "source": source, "title": "Bill"}
    as_block, as_text = (
        {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
        for content in ([document], ["Bill\n", "Due: 5"])
    )
    expected = tokens(server, "/v1/chat/completions", as_text, "")
    assert tokens(server, "/v1/messages", as_block, "") == expected


def test_a_key_is_one_tenant_in_either_header_and_beside_a_wrong_one():
    keys = ["one", "two"]
    spellings = [
        {"authorization": "Bearer one"},
        {"x-api-key": "one"},
        {"authorization": "Bearer made-up", "x-api-key": "one"},
    ]
    (tenant,) = {tenant_of(headers, keys) for headers in spellings}
    assert tenant != tenant_of({"x-api-key": "two"}, keys)
