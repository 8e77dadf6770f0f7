"""One choice's tokens, turned into what the client sees: reasoning, text, calls and a finish."""

from collections.abc import Sequence
from typing import NamedTuple

from tectum.gateway.output.detokenizer import Detokenizer, TokenBytes
from tectum.gateway.output.reasoning import REASONING_TAGS, Phase, ReasoningParser
from tectum.gateway.output.stop_strings import StopStrings
from tectum.gateway.output.tools.calls import ToolCallDelta
from tectum.gateway.output.tools.parser import ParsedText, ToolParser
from tectum.gateway.request import GenerationOptions, ToolCall
from tectum.protocol.sampling import ChoiceToken, Finish, Token


class Delta(NamedTuple):
    """A choice's next token, and what can be sent because of it.

    One is made for every token, and a frozen dataclass takes five times as long to make.
    """

    choice: int
    text: str
    token: Token | None  # None only when max_tokens is 0.
    finish: Finish | None
    reasoning: str | None = None  # None if the request's reasoning is not separated.
    is_reasoning_token: bool = False  # The tags around the thinking, and its label, do not count.
    tool_call_deltas: Sequence[ToolCallDelta] = ()
    tool_calls: Sequence[ToolCall] = ()  # The well-formed calls that have just ended.
    stop_reason: str | int | None = None  # The request's stop string or token that ended it.


class ChoiceProcessor:
    """The part of vLLM's output processor that works on text, for one choice.

    Stop strings and tool calls are looked for in the answer only, and not in the thinking.
    """

    def __init__(
        self,
        token_bytes: TokenBytes,
        options: GenerationOptions,
        reasoning_parser: ReasoningParser | None,
        tool_parser: ToolParser | None,
        *,
        continues_text: bool,
        is_chat: bool = False,
    ) -> None:
        tags = dict(tool_parser.format.special_tokens) if tool_parser else {}
        if is_chat and not reasoning_parser:
            tags |= {tag: tag for tag in REASONING_TAGS}
        self._options = options
        self._num_tokens = 0
        self._detokenizer = Detokenizer(
            token_bytes,
            continues_text=continues_text,
            skip_special_tokens=options.skip_special_tokens,
            tags=tags,
        )
        self._reasoning_parser = reasoning_parser
        self._stop_strings = StopStrings(
            options.stop, include_stop=options.include_stop_str_in_output
        )
        self._tool_parser = tool_parser
        # Whether it may finish the choice before decode does, and so needs each token soon.
        self.may_stop_early = bool(options.stop or (tool_parser and tool_parser.takes_one_call))
        has_parser = bool(reasoning_parser or tool_parser)
        self._only_detokenizes = not (has_parser or options.stop or options.max_tokens == 0)

    def plain_text(self, token_ids: Sequence[int]) -> str | None:
        """The text of tokens that end nothing, if `process` would do no more than look it up."""
        return self._detokenizer.plain_text(token_ids) if self._only_detokenizes else None

    def process(self, chosen: ChoiceToken) -> Delta:
        """The delta may finish a choice that decode has not, at a stop string or a tool call."""
        options = self._options
        token = chosen.token
        finish = chosen.finish
        if self._only_detokenizes and not finish:
            return Delta(chosen.choice, self._detokenizer.add(token.id), token, None)
        if options.max_tokens == 0:
            return Delta(chosen.choice, text="", token=None, finish=Finish.LENGTH)

        self._num_tokens += 1
        text = ""
        is_stop_token = finish is Finish.STOP
        if not is_stop_token or options.include_stop_str_in_output:
            text = self._detokenizer.add(token.id)
        if finish:
            text += self._detokenizer.flush()

        may_stop = self._num_tokens > options.min_tokens
        stop_reason: str | int | None = None
        reasoning = None
        is_reasoning_token = False
        if parser := self._reasoning_parser:
            was_thinking = parser.phase is Phase.THINKING
            was_in_label = parser.is_in_label
            reasoning, text = parser.feed(
                text, token.id, last=finish is not None, is_cut=not is_stop_token
            )
            if not options.include_reasoning:
                reasoning = ""
            has_just_closed = was_thinking and parser.phase is not Phase.THINKING
            is_reasoning_token = was_thinking and not (has_just_closed or was_in_label)
            # A client that stops at the end tag wants the thinking alone.
            if has_just_closed and may_stop and parser.end_tag in options.stop:
                stop_reason, text = parser.end_tag, ""

        if options.stop:
            text = self._stop_strings.feed(text, last=finish is not None, may_stop=may_stop)
        stop_reason = stop_reason or self._stop_strings.stopped_by
        if stop_reason is not None:
            finish = Finish.STOP
        elif is_stop_token and token.id in options.stop_token_ids:
            stop_reason = token.id

        call_deltas: Sequence[ToolCallDelta] = ()
        calls: Sequence[ToolCall] = ()
        if self._tool_parser:
            parsed, finish = _separate_calls(self._tool_parser, text, finish)
            text, call_deltas, calls = parsed.text, parsed.deltas, parsed.calls
        return Delta(
            chosen.choice,
            text,
            token,
            finish,
            reasoning=reasoning,
            is_reasoning_token=is_reasoning_token,
            tool_call_deltas=call_deltas,
            tool_calls=calls,
            stop_reason=stop_reason,
        )


def _separate_calls(
    parser: ToolParser, text: str, finish: Finish | None
) -> tuple[ParsedText, Finish | None]:
    parsed = parser.feed(text, last=finish is not None)
    # A call that max_tokens cut off is over too, but the client must hear why.
    if parser.has_its_one_call and (finish is None or parsed.calls):
        finish = Finish.STOP
    if finish is Finish.STOP and parser.has_well_formed_call:
        finish = Finish.TOOL_CALLS
    return parsed, finish
