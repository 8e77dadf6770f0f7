"""Thinking is told from the answer, alike however the text is cut."""

import pytest

from tectum.gateway.output.reasoning import (
    QWEN3,
    Phase,
    ReasoningFormat,
    ReasoningParser,
    Thinking,
)
from tests.support.texts import every_cutting

START, END, OTHER = 1, 2, 3


def read(tokens, phase, format=QWEN3, has_grammar=False, continues_text=False):
    thinking = Thinking(format, phase, START, END)
    parser = ReasoningParser(thinking, has_grammar=has_grammar, continues_text=continues_text)
    parsed = [parser.feed(*token, last=n == len(tokens)) for n, token in enumerate(tokens, start=1)]
    return tuple("".join(texts) for texts in zip(*parsed, strict=True))


@pytest.mark.parametrize(
    ("phase", "text", "reasoning", "answer"),
    [
        (Phase.UNDECIDED, "<think>\nA\n\nb.\n</think>\n\n  Yes.\n", "A\n\nb.", "  Yes.\n"),
        (Phase.UNDECIDED, "\n<think>\n\n</think>\n\nYes.", "", "Yes."),
        (Phase.UNDECIDED, " Write <think>a</think>.", "", " Write <think>a</think>."),
        (Phase.UNDECIDED, "<thin", "", "<thin"),
        (Phase.THINKING, "A <think> b</think>Yes </think>.", "A <think> b", "Yes </think>."),
        (Phase.THINKING, "<think>\nA</think>\n\n\nYes.", "A", "\nYes."),
        (Phase.THINKING, "Cut off\n</thi", "Cut off\n</thi", ""),
        (Phase.THINKING, "Cut off\n", "Cut off\n", ""),
        (Phase.ANSWERING, "\n<think>a</think>", "", "\n<think>a</think>"),
    ],
)
def test_thinking_is_read_alike_however_the_text_is_cut(phase, text, reasoning, answer):
    for pieces in every_cutting(text):
        assert read([(piece, OTHER) for piece in pieces], phase) == (reasoning, answer)


def test_under_a_grammar_only_the_tags_own_tokens_count():
    tokens = [("<think>", START), ("a</think>b", OTHER), ("<think>", START), ("</think>", END)]
    tokens += [("c", OTHER), ("</think>", END)]
    assert read(tokens, Phase.UNDECIDED, has_grammar=True) == ("a</think>b<think>", "c</think>")
    assert read(tokens, Phase.UNDECIDED) == ("a", "b<think></think>c</think>")


def test_continued_thinking_keeps_its_first_newline():
    assert read([("\nb</think>c", OTHER)], Phase.THINKING, continues_text=True) == ("\nb", "c")


def test_tags_may_be_special_tokens_that_have_no_text():
    format = ReasoningFormat("<|channel>", "<channel|>", separator="", label="thought")
    tokens = [("", START), ("thought\na\n", OTHER), ("", END), ("b", OTHER)]
    assert read(tokens, Phase.UNDECIDED, format) == ("a", "b")
