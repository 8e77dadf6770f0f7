"""One conversation with media, a thought and two calls, as each HTTP API writes it."""

import base64

from tests.support.media import clip, data_url, encode, picture
from tests.support.pdfs import file_part, numbered_pdf

PHOTO, SCREEN, VIDEO, PDF = (
    encode(picture(0)),
    encode(picture(1)),
    clip([picture(2)]),
    numbered_pdf(2),
)
TOOL = {"name": "look", "description": "Look.", "parameters": {"properties": {"at": {}}}}
CALLS = {"call_1": '{"at": "écran"}', "call_2": "{}"}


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
