"""One choice's tokens, turned into what the client sees: text, tool calls and a finish reason."""

from collections.abc import Sequence
from dataclasses import dataclass

from tectum.gateway.output.detokenizer import Detokenizer, TokenBytes
from tectum.gateway.output.tools.formats import ToolFormat
from tectum.gateway.output.tools.parser import ToolParser
from tectum.gateway.request import GenerationOptions, ToolCall, ToolUse
from tectum.protocol.sampling import ChoiceToken, Finish, Token


@dataclass(frozen=True, slots=True)
class Delta:
    """A choice's next token, and what can be sent because of it."""

    choice: int
    text: str
    token: Token | None  # None only when max_tokens is 0.
    finish: Finish | None
    tool_calls: Sequence[ToolCall] = ()
    stop_reason: str | int | None = None  # The request's stop string or token that ended it.


class ChoiceProcessor:
    """The part of vLLM's output processor that works on text, for one choice."""

    def __init__(
        self,
        token_bytes: TokenBytes,
        options: GenerationOptions,
        tool_use: ToolUse,
        tool_format: ToolFormat,
        *,
        continues_text: bool,
    ) -> None:
        self._options = options
        self._num_tokens = 0
        self._detokenizer = Detokenizer(
            token_bytes,
            options.stop,
            continues_text=continues_text,
            include_stop=options.include_stop_str_in_output,
            skip_special_tokens=options.skip_special_tokens,
        )
        tool_names = {tool.name for tool in tool_use.callable_tools}
        self._tool_parser = ToolParser(tool_format, tool_names) if tool_names else None
        self._parallel_tool_calls = tool_use.parallel
        # Whether it may finish the choice before decode does, and so needs each token soon.
        self.may_stop_early = bool(options.stop or (tool_names and not tool_use.parallel))

    def process(self, chosen: ChoiceToken) -> Delta:
        """The delta may finish a choice that decode has not, at a stop string or a tool call."""
        options = self._options
        token = chosen.token
        finish = chosen.finish
        if options.max_tokens == 0:
            return Delta(chosen.choice, text="", token=None, finish=Finish.LENGTH)

        self._num_tokens += 1
        text = ""
        is_stop_token = finish is Finish.STOP
        if not is_stop_token or options.include_stop_str_in_output:
            text = self._detokenizer.add(token.id, may_stop=self._num_tokens > options.min_tokens)
        if finish:
            text += self._detokenizer.flush()

        stop_reason: str | int | None = self._detokenizer.stopped_by
        if stop_reason is not None:
            finish = Finish.STOP
        elif is_stop_token and token.id in options.stop_token_ids:
            stop_reason = token.id
        if not self._tool_parser:
            return Delta(chosen.choice, text, token, finish, stop_reason=stop_reason)

        text, calls = self._tool_parser.feed(text, last=finish is not None)
        if calls and not self._parallel_tool_calls:
            calls = calls[:1]
            finish = Finish.STOP
        if finish is Finish.STOP and self._tool_parser.calls_made:
            finish = Finish.TOOL_CALLS
        return Delta(chosen.choice, text, token, finish, tool_calls=calls, stop_reason=stop_reason)
