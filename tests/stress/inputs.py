"""Requests that are legal, or nearly so, and that turn into far more work than their size shows."""

import functools
import io
import json
import random
import secrets
import struct
import zlib

import av
from PIL import Image

from tectum.v1.inference_pb2 import GenerateRequest
from tests.support import tiny_families
from tests.support.media import encode, image_part, picture, user, video_part

CONTEXT = 2**17


def long_context_model(folder):
    return tiny_families.qwen2_5_vl(folder, max_position_embeddings=CONTEXT)


def chat(*messages, **fields):
    defaults = {"max_tokens": 2, "ignore_eos": True, "cache_salt": secrets.token_hex()}
    return {"messages": messages or [user("Hello")], **defaults, **fields}


def small_image():
    return chat(user(image_part(picture(0))))


def with_schema(schema):
    return chat(response_format={"type": "json_schema", "json_schema": {"schema": schema}})


def recursive_schema(types=2000):
    """Its references go thousands deep, and the compiler follows them on its stack."""
    rng = random.Random(0)

    def references():
        return {f"f{k}": {"$ref": f"#/$defs/T{rng.randrange(types)}"} for k in range(3)}

    definitions = {f"T{i}": {"type": "object", "properties": references()} for i in range(types)}
    return with_schema({"$defs": definitions, "$ref": "#/$defs/T0"})


def wide_schema(properties=5000):
    prefix = secrets.token_hex(2)
    optional = {f"{prefix}{i}": {"type": "string"} for i in range(properties)}
    return with_schema({"type": "object", "properties": optional})


def flat_png(side):
    """RGBA of one colour, written without ever holding its pixels."""

    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    compressor, line = zlib.compressobj(1), b"\0" + bytes([200, 30, 30, 128]) * side
    pixels = b"".join(compressor.compress(line) for _ in range(side)) + compressor.flush()
    header = struct.pack(">IIBBBBB", side, side, 8, 6, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")
    )


@functools.cache
def jpeg(width, height, seed=0):
    return encode(
        picture(seed, (320, 240)).resize((width, height), Image.Resampling.NEAREST), "JPEG"
    )


def photo(width, height, seed=0, **fields):
    return chat(user(image_part(jpeg(width, height, seed))), **fields)


@functools.cache
def panning_video(frames, size=(448, 252)):
    """Four frames a second, no two alike, with the encoder's usual distance between keyframes."""
    scene, file = picture(0, (size[0] + frames, size[1])), io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=4, options={"preset": "ultrafast"})
        stream.width, stream.height = size
        for left in range(frames):
            frame = av.VideoFrame.from_image(scene.crop((left, 0, left + size[0], size[1])))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def video(frames, **fields):
    return chat(user(video_part(panning_video(frames))), **fields)


def prose(characters):
    words = ["light", "house", "keeper", "of", "the", "stormy", "northern", "sea,", "1897."]
    return " ".join(random.Random(characters).choices(words, k=characters // 4))[:characters]


def many_messages(count):
    return chat(*[{"role": "user", "content": "a"}] * count)


def large_tool_arguments(values):
    call = {"id": "1", "function": {"name": "f", "arguments": json.dumps({"rows": [[]] * values})}}
    return chat(user("Go."), {"role": "assistant", "tool_calls": [call]})


def large_body(nbytes):
    """As bytes. Its one image is no image, which only decoding it can tell."""
    body = json.dumps(chat(user({"type": "image_url", "image_url": "data:;base64,@"}))).encode()
    return body.replace(b"@", b"AAAA" * (nbytes // 4))


def echo_with_logprobs(characters):
    return {"prompt": prose(characters), "echo": True, "logprobs": 20, "n": 16, "max_tokens": 1}


def wide_beam_search(max_tokens):
    stops = list(range(256))
    return chat(n=128, use_beam_search=True, stop_token_ids=stops, max_tokens=max_tokens)


def many_prompts(max_tokens):
    prompts = [f"Story {number}:" for number in range(256)]
    return {"prompt": prompts, "max_tokens": max_tokens, "ignore_eos": True}


def grpc_question(image_file):
    parts = [{"image": {"data": image_file}}, {"text": "What is it?"}]
    return GenerateRequest(
        messages=[{"role": "user", "parts": parts}],
        sampling={"max_tokens": 1},
        cache_salt=secrets.token_hex(),
    )
