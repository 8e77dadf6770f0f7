"""Separates a model's thinking from its answer, as the text streams."""

import enum
from dataclasses import dataclass

from tectum.gateway.output.detokenizer import TOKEN_MARK, unmarked
from tectum.gateway.output.text_reader import Reading, TextReader, TrailingBlanks, take_joined

# These stand for the tags' own tokens, which tells those from other tokens that spell a tag.
# Decoding UTF-8 never gives a surrogate, so no text can be mistaken for them.
_START_TOKEN = "\ud800"
_END_TOKEN = "\ud801"


@dataclass(frozen=True)
class ReasoningFormat:
    """An answer may begin with thinking between two tags. Newlines beside the tags are layout."""

    start_tag: str
    end_tag: str
    separator: str  # What the model has learnt to write between the end tag and its answer.
    label: str = ""  # What follows the start tag, and is no part of the thinking.
    # The tags are special tokens, which no text has. So the start tag opens thinking anywhere.
    may_reopen: bool = False


QWEN3 = ReasoningFormat(start_tag="<think>", end_tag="</think>", separator="\n\n")
GEMMA4_CHANNEL = ReasoningFormat(
    start_tag="<|channel>", end_tag="<channel|>", separator="", label="thought\n", may_reopen=True
)
# The values of --reasoning-parser, besides `none`.
_BY_PARSER_NAME = {"qwen3": QWEN3, "deepseek_r1": QWEN3, "gemma4": GEMMA4_CHANNEL}
# Where thinking is left in the answer, its tags are too, even if they are special tokens.
REASONING_TAGS = (GEMMA4_CHANNEL.start_tag, GEMMA4_CHANNEL.end_tag)


def pick_reasoning_format(parser_name: str | None, template: str) -> ReasoningFormat | None:
    if parser_name == "none":
        return None
    if parser_name:
        return _BY_PARSER_NAME[parser_name]
    for format in _BY_PARSER_NAME.values():
        if format.start_tag in template or format.end_tag in template:
            return format
    return None


class Phase(enum.Enum):
    """Where a prompt, or an answer so far, ends."""

    UNDECIDED = enum.auto()  # The model may open its thinking, or answer at once.
    THINKING = enum.auto()
    ANSWERING = enum.auto()


def phase_after(format: ReasoningFormat, prompt: str, begun_answer: str = "") -> Phase:
    """`begun_answer` is the text of a final message that the model is to continue.

    Only that, and the template's last words, count. A tag in any other message means nothing.
    """
    begun_answer = begun_answer.strip()
    before = prompt.rstrip().removesuffix(begun_answer).rstrip()
    if before.endswith(format.end_tag) and not begun_answer:
        return Phase.ANSWERING
    opening = (format.start_tag + format.label).rstrip()
    if before.endswith(opening) or begun_answer.startswith(format.start_tag):
        return Phase.ANSWERING if format.end_tag in begun_answer else Phase.THINKING
    return Phase.ANSWERING if begun_answer else Phase.UNDECIDED


@dataclass(frozen=True, slots=True)
class Thinking:
    """What one request's parser and grammar must know of thinking."""

    format: ReasoningFormat
    phase: Phase  # At the end of the prompt.
    # The tags' tokens. Each is None if the vocabulary has no single token for it.
    start_token_id: int | None
    end_token_id: int | None


class ReasoningParser:
    def __init__(
        self, thinking: Thinking, *, has_grammar: bool, continues_text: bool, call_tag: str = ""
    ) -> None:
        """`call_tag` begins a tool call. It counts here only if it comes with `TOKEN_MARK`."""
        self.phase = thinking.phase
        self.is_in_label = False
        self.end_tag = thinking.format.end_tag
        self._format = format = thinking.format
        self._continues_text = continues_text
        self._stand_ins = {
            thinking.start_token_id: (format.start_tag, _START_TOKEN),
            thinking.end_token_id: (format.end_tag, _END_TOKEN),
        }
        # A grammar knows a tag by its token alone, and both must agree where the answer begins.
        self._start_marks: tuple[str, ...] = (_START_TOKEN,)
        self._end_marks: tuple[str, ...] = (_END_TOKEN,)
        if not has_grammar or thinking.start_token_id is None:
            self._start_marks += (format.start_tag,)
        if not has_grammar or thinking.end_token_id is None:
            self._end_marks += (format.end_tag,)
        self._call_marks = (call_tag + TOKEN_MARK,) if call_tag and format.may_reopen else ()
        self._is_cut = False
        self._reader = TextReader()
        self._reasoning: list[str] = []
        self._answer: list[str] = []
        self._parsing = self._parse()

    def feed(
        self, text: str, token_id: int, *, last: bool, is_cut: bool = False
    ) -> tuple[str, str]:
        """Takes a token's text, and returns the reasoning and the answer that are now certain.

        With `is_cut`, it is a limit that ends the text, and not the model.
        """
        if token_id in self._stand_ins:
            tag, stand_in = self._stand_ins[token_id]
            reopens = self._format.may_reopen and stand_in == _START_TOKEN
            if reopens or self.phase is not Phase.ANSWERING:
                text = text.removesuffix(tag) + stand_in
        self._is_cut = is_cut
        self._reader.add(text, last=last)
        next(self._parsing, None)
        return unmarked(self._take(self._reasoning)), self._take(self._answer)

    def _take(self, pieces: list[str]) -> str:
        """A tag that opened or closed nothing is text."""
        text = take_joined(pieces).replace(_START_TOKEN, self._format.start_tag)
        return text.replace(_END_TOKEN, self._format.end_tag)

    def _parse(self) -> Reading[None]:
        if self.phase is Phase.UNDECIDED:
            blanks = yield from self._reader.skip()
            if not (yield from self._accept_opening()):
                self.phase = Phase.ANSWERING
                self._answer.append(blanks)
                if self._format.may_reopen:  # After a tool's result, a model may only close it.
                    yield from self._reader.accept(_END_TOKEN)
        elif self.phase is Phase.THINKING and not self._continues_text:
            yield from self._reader.skip("\n")
            yield from self._accept_opening()  # Some models repeat the template's tag.
        if self.phase is Phase.THINKING:
            yield from self._read_thinking()
        reopeners = (_START_TOKEN,) if self._format.may_reopen else ()
        while (yield from self._reader.until(reopeners, self._answer.append)):
            yield from self._accept_opening()
            yield from self._read_thinking()

    def _accept_opening(self) -> Reading[bool]:
        for mark in self._start_marks:
            if (yield from self._reader.accept(mark)):
                self.phase = Phase.THINKING
                self.is_in_label = True
                label = self._format.label
                if not (yield from self._reader.accept(label, may_be_cut=True)):
                    yield from self._reader.accept(label.rstrip())
                self.is_in_label = False
                yield from self._reader.skip("\n")
                return True
        return False

    def _read_thinking(self) -> Reading[None]:
        thinking = TrailingBlanks("\n", self._reasoning.append)
        yield from self._reader.until((*self._end_marks, *self._call_marks), thinking.add)
        # A model may make its calls and end its turn without closing the thinking. So from a call
        # on, the text is held back until it is known whether it was only a draft.
        from_call_on: list[str] = []
        is_closed = yield from self._reader.through(self._end_marks, from_call_on.append)
        if from_call := "".join(from_call_on):
            if not (is_closed or self._is_cut):
                self._answer.append(from_call)
                return
            thinking.add(from_call)
        if not is_closed:
            thinking.flush()
            return
        self.phase = Phase.ANSWERING
        for character in self._format.separator:
            yield from self._reader.accept(character)
