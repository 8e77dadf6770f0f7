"""Streamed text has only whole characters, and ends before a stop string."""

import random

import pytest

from tectum.gateway.output.detokenizer import Detokenizer, TokenBytes
from tectum.gateway.output.stop_strings import StopStrings
from tectum.gateway.prompt.tokenizer import ChatTokenizer
from tectum.models.loading.checkpoint import Checkpoint
from tests.support.texts import AWKWARD


@pytest.fixture(scope="module")
def tokenizer(tiny_vlm):
    return ChatTokenizer(Checkpoint(tiny_vlm), ["<image>", "<video>"])


def stream(tokenizer, ids, stops=()):
    detokenizer, stop_strings = Detokenizer(TokenBytes(tokenizer.backend)), StopStrings(stops)
    pieces = []
    for token_id in ids:
        pieces.append(stop_strings.feed(detokenizer.add(token_id), last=False))
        if stop_strings.stopped_by:
            return pieces
    return [*pieces, stop_strings.feed(detokenizer.flush(), last=True)]


@pytest.mark.parametrize("text", AWKWARD)
def test_a_stream_never_splits_a_character(tokenizer, text):
    ids = tokenizer.encode_raw(text)
    assert "".join(stream(tokenizer, ids)) == text
    assert b"".join(map(TokenBytes(tokenizer.backend).bytes_of, ids)) == text.encode()


def test_any_tokens_stream_to_the_text_that_they_decode_to(tokenizer):
    rng = random.Random(0)
    for _ in range(500):
        ids = [rng.randrange(rng.choice([260, 49280])) for _ in range(rng.randint(1, 12))]
        assert "".join(stream(tokenizer, ids)) == tokenizer.backend.decode(ids), ids


@pytest.mark.parametrize("family", ["qwen2_vl", "llava_next_video"])
def test_tokens_that_are_only_looked_up_give_what_adding_them_would(tiny, family):
    backend = ChatTokenizer(Checkpoint(tiny(family))).backend
    token_bytes, rng, looked_up = TokenBytes(backend), random.Random(0), 0
    tags = {backend.id_to_token(token_id): "a tag" for token_id in range(100, 120)}
    for _ in range(300):
        short, long = Detokenizer(token_bytes, tags=tags), Detokenizer(token_bytes, tags=tags)
        for _ in range(6):
            ids = [rng.randrange(backend.get_vocab_size()) for _ in range(rng.randint(1, 3))]
            text = short.plain_text(ids)
            looked_up += text is not None
            if text is None:
                text = "".join(map(short.add, ids))
            assert text == "".join(map(long.add, ids)), ids
    assert looked_up > 100


@pytest.mark.parametrize(
    ("stops", "expected"),
    [
        (["o thr"], "one tw"),
        (["three", "wo"], "one t"),
        (["one"], ""),
        (["four!"], "one two three four"),
        (["two tree"], "one two three four"),
    ],
)
def test_text_ends_before_the_first_stop_string(tokenizer, stops, expected):
    assert "".join(stream(tokenizer, tokenizer.encode_raw("one two three four"), stops)) == expected


def test_byte_tokens_that_are_not_utf_8_spoil_nothing_around_them(tiny):
    tokenizer = ChatTokenizer(Checkpoint(tiny("llava_next_video")))
    ids = tokenizer.encode_raw("the 你好")
    assert "".join(stream(tokenizer, ids)) == "the 你好"
    assert "".join(stream(tokenizer, [*ids, ids[-1], *ids[-3:]])) == "the 你好\ufffd好"
