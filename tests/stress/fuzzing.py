"""Seeded fuzzing of schemas, request bodies and damaged media. Each gives a path and a body."""

import copy
import json
import random

from tests.stress.inputs import chat, with_schema
from tests.support.media import image_part, picture, user, video_part
from tests.support.media_variants import (
    LOSSLESS_IMAGES,
    LOSSLESS_VIDEOS,
    LOSSY_IMAGES,
    LOSSY_VIDEOS,
)
from tests.support.pdfs import file_part, numbered_pdf

CHAT = "/v1/chat/completions"
_ODD_VALUES = [
    None,
    True,
    -1,
    0,
    2**31,
    2**64,
    1e308,
    -0.5,
    "",
    "\ud800",
    "a" * 70_000,
    [],
    {},
    [[]],
]
_PATTERNS = [
    "(a*)*b",
    "[a-z]{1,9999}",
    "(" * 300 + "a" + ")" * 300,
    "(.*a){20}",
    "\\p{L}+",
    "(?=a)",
]
_IMAGES = [*(data for data, _ in LOSSLESS_IMAGES.values()), *LOSSY_IMAGES.values()]
_PDF = numbered_pdf(3, size=(100, 100))
_LENGTHS = ("max_tokens", "max_output_tokens")
_VIDEOS = [*LOSSLESS_VIDEOS.values(), *LOSSY_VIDEOS.values()]


def fuzzed(seed):
    rng = random.Random(seed)
    path, body = [_fuzzed_schema, _fuzzed_body, _damaged_media, _fuzzed_job][seed % 4](rng)
    return path, body if isinstance(body, bytes) else json.dumps(body).encode()


def _fuzzed_schema(rng):
    names = [f"T{number}" for number in range(rng.choice([1, 5, 200]))]

    def schema(depth):
        leaves = [
            lambda: {"$ref": f"#/$defs/{rng.choice(names)}"},
            lambda: {"type": "string", "pattern": rng.choice(_PATTERNS)},
            lambda: {"type": "string", "minLength": rng.choice([0, 9, 10**6])},
            lambda: {"type": "number", "multipleOf": rng.choice([0, 0.1, 7]), "maximum": 1e300},
            lambda: {"enum": rng.sample(_ODD_VALUES, 3)},
            lambda: {rng.choice(["type", "items", "required"]): rng.choice(_ODD_VALUES)},
        ]
        branches = [
            lambda: {
                "type": "array",
                "items": schema(depth - 1),
                "minItems": rng.choice([0, 10**5]),
            },
            lambda: {"type": "object", "properties": {k: schema(depth - 1) for k in "abc"}},
            lambda: {rng.choice(["anyOf", "allOf", "oneOf"]): [schema(depth - 1), schema(0)]},
        ]
        return rng.choice(branches if depth > 0 else leaves + leaves[:1] * 6)()

    definitions = {name: schema(rng.randrange(3)) for name in names}
    return CHAT, with_schema({"$defs": definitions, **schema(2)}) | {"max_tokens": 8}


def _fuzzed_body(rng):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
    options = {"n": 2, "stop": ["a"], "seed": 1, "logit_bias": {"7": 1}, "stream": True}
    kwargs = {"mm_processor_kwargs": {"max_pixels": 4096}, "chat_template_kwargs": {"a": 1}}
    path, body = rng.choice(
        [
            (CHAT, chat(user("Hi"), call, tools=[tool], tool_choice="required", **options)),
            (CHAT, chat(user(image_part(picture(0)), "Hi"), **kwargs)),
            ("/v1/completions", {"prompt": ["a", [7, 8]], "echo": True, "logprobs": 2, **options}),
            ("/tokenize", {"messages": [user("Hi")], "return_token_strs": True}),
            ("/detokenize", {"tokens": [7, 8], "model": ""}),
        ]
    )
    return path, _with_a_flaw(rng, body)


def _fuzzed_job(rng):
    """The bodies of agents, documents and search."""
    image, file = image_part(picture(0)), file_part(_PDF, pages="1-2")
    url, parameters = image["image_url"]["url"], {"type": "object"}
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    shot = [{"type": "input_image", "image_url": url}]
    responses = {
        "input": [
            user({"type": "input_file", **file["file"]}),
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm"}]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": shot},
        ],
        "tools": [{"type": "function", "name": "f", "parameters": parameters}],
        "tool_choice": {"type": "function", "name": "f"},
        "text": {"format": {"type": "text"}},
        "reasoning": {"effort": "low"},
        "stream": True,
        "max_output_tokens": 2,
    }
    use = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}
    result = {"type": "tool_result", "tool_use_id": "1"}
    messages = {
        "system": [{"type": "text", "text": "Hi"}],
        "messages": [
            user({"type": "document", "source": {"type": "text", "data": "Hi"}, "title": "A"}),
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, use]},
            user(result | {"content": [{"type": "image", "source": source}]}),
        ],
        "tools": [{"name": "f", "input_schema": parameters}],
        "tool_choice": {"type": "any"},
        "thinking": {"type": "enabled", "budget_tokens": 1},
        "stop_sequences": ["a"],
        "max_tokens": 2,
    }
    path, body = rng.choice(
        [
            ("/v1/responses", responses),
            ("/v1/messages", messages),
            ("/v1/messages/count_tokens", messages),
            ("/v1/embeddings", {"input": [[7, 8], [9]], "dimensions": 4}),
            ("/v1/embeddings", {"messages": [[user(file)], [user("Hi")]], "normalize": True}),
            ("/v1/rerank", {"query": {"image": url}, "documents": ["a", [file]], "top_n": 1}),
        ]
    )
    if rng.random() < 0.15:
        return CHAT, chat(user(file_part(_damaged(rng, _PDF))))
    return path, _with_a_flaw(rng, body)


def _with_a_flaw(rng, body):
    if rng.random() < 0.2:
        return _damaged(rng, json.dumps(body).encode())
    body = json.loads(json.dumps(body))
    parent = body
    while True:
        # Without max_tokens, a request is sound, and runs to the end of the context.
        keys = [key for key in parent if key not in _LENGTHS] if isinstance(parent, dict) else None
        key = rng.choice(keys or range(len(parent)))
        if not (parent[key] and isinstance(parent[key], dict | list)) or rng.random() < 0.3:
            parent[key] = copy.deepcopy(rng.choice(_ODD_VALUES))
            return body
        parent = parent[key]


def _damaged_media(rng):
    as_part, files = rng.choice([(image_part, _IMAGES), (video_part, _VIDEOS)])
    return CHAT, chat(user(as_part(_damaged(rng, rng.choice(files)))))


def _damaged(rng, data):
    """Most of the damage falls near the ends, where the headers and the indexes are."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 2, 8])):
        offset = rng.randrange(min(len(data), rng.choice([64, 1024, len(data)])))
        start = rng.choice([offset, offset, len(data) - 1 - offset])
        patch = rng.choice([b"\0" * 4, b"\xff" * 4, b"\x7f\xff", rng.randbytes(1)])
        data[start : start + len(patch)] = patch
    return bytes(data[: rng.randrange(1, len(data))] if rng.random() < 0.1 else data)
