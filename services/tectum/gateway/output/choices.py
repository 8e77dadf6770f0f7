"""One choice's tokens, turned into what the client sees: text, tool calls and an ending."""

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


class OutputProcessor:
    def __init__(
        self,
        token_bytes: TokenBytes,
        options: GenerationOptions,
        tool_use: ToolUse,
        format: ToolFormat,
        *,
        continues_text: bool,
    ) -> None:
        self.token_ids: list[int] = []
        self._options = options
        self._text = Detokenizer(
            token_bytes,
            options.stop,
            continues_text=continues_text,
            keep_stop=options.include_stop_str_in_output,
            skip_special_tokens=options.skip_special_tokens,
        )
        names = {tool.name for tool in tool_use.callable_tools}
        self._parser = ToolParser(format, names) if names else None
        self._one_call = not tool_use.parallel

    def read(self, chosen: ChoiceToken) -> Delta:
        options, token, finish = self._options, chosen.token, chosen.finish
        if options.max_tokens == 0:
            return Delta(chosen.choice, "", None, Finish.LENGTH)
        self.token_ids.append(token.id)
        text, may_stop = "", len(self.token_ids) > options.min_tokens
        if finish is not Finish.STOP or options.include_stop_str_in_output:
            text = self._text.add(token.id, may_stop=may_stop)
        if finish:
            text += self._text.flush()
        reason: str | int | None = self._text.stopped_by
        if reason is not None:
            finish = Finish.STOP
        elif finish is Finish.STOP and token.id in options.stop_token_ids:
            reason = token.id
        if not self._parser:
            return Delta(chosen.choice, text, token, finish, stop_reason=reason)

        text, calls = self._parser.feed(text, last=finish is not None)
        if calls and self._one_call:
            calls, finish = calls[:1], Finish.STOP
        if finish is Finish.STOP and self._parser.calls_made:
            finish = Finish.TOOL_CALLS
        return Delta(chosen.choice, text, token, finish, calls, reason)
