"""A conversation as the text that the model's chat template makes of it."""

import inspect
import json
from pathlib import Path
from typing import Any

from tectum.gateway.prompt.tokenizer import ChatTokenizer
from tectum.gateway.prompt.tools_as_text import with_tools_as_text
from tectum.gateway.request import Conversation, Json, MediaPart, Message, Tool, ToolCall
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.planner import Planner
from tectum.runtime.errors import InvalidRequest, StartupError, quoted

# A word that no template holds. If it is in the output, the template has passed its input on.
_PROBE = "probe_3f9c"


class ChatTemplate:
    def __init__(
        self,
        checkpoint: Checkpoint,
        override: str | None,
        tokenizer: ChatTokenizer,
        planner: Planner[Any] | None,
    ) -> None:
        self._tokenizer = tokenizer
        self._planner = planner  # None for a model that takes only text.
        self._source = (
            (override and _read_override(override))
            or checkpoint.read_json("chat_template.json").get("chat_template")
            or tokenizer.hf.chat_template
        )
        self._reserved_kwargs = {
            "messages",
            *inspect.signature(tokenizer.hf.apply_chat_template).parameters,
            *tokenizer.hf.special_tokens_map,
        }

        # A template takes a message's content as a string, as a list of parts, or both ways. Given
        # the wrong format it does not fail: it drops the text, or prints the list as Python does.
        self._takes_strings = _PROBE in self._probe(_PROBE)
        from_list = self._probe([_text_part(_PROBE)])
        self._takes_lists = _PROBE in from_list and "'type'" not in from_list

        tool = Tool(name=_PROBE, description="", parameters={"type": "object"})
        content = "?" if self._takes_strings else [_text_part("?")]
        with_tools = self._probe(content, tools=[self._tool(tool)])
        # What the template tells the model about calling tools. Empty if it knows nothing of them.
        self.tool_instructions = with_tools if _PROBE in with_tools else ""

    def render(self, conversation: Conversation) -> str:
        """The prompt, in which all of the client's text is escaped."""
        if not self._source:
            raise InvalidRequest(
                "the model has no chat template (--chat-template); send a raw prompt instead"
            )
        kwargs = conversation.chat_template_kwargs or {}
        if reserved := self._reserved_kwargs & kwargs.keys():
            raise InvalidRequest(f"chat_template_kwargs cannot set {quoted(min(reserved))}")
        messages = conversation.messages
        tools = conversation.tool_use.tools
        if not self.tool_instructions:
            messages = with_tools_as_text(messages, tools)
            tools = ()
        try:
            return self._apply(
                [self._message(message) for message in messages],
                tools=[self._tool(tool) for tool in tools] or None,
                add_generation_prompt=conversation.add_generation_prompt,
                continue_final_message=conversation.continue_final_message,
                **{name: self._escaped(value) for name, value in kwargs.items()},
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            reason = self._tokenizer.unescape(str(error))[:300]
            raise InvalidRequest(f"the chat template refused the messages: {reason}") from None

    def _apply(self, messages: list[Json], **kwargs: Any) -> str:
        # Several named templates come as a dict, from which transformers picks one itself.
        source = self._source if isinstance(self._source, str) else None
        apply = self._tokenizer.hf.apply_chat_template
        return str(apply(messages, chat_template=source, tokenize=False, **kwargs))

    def _probe(self, content: object, **kwargs: Any) -> str:
        """What the template makes of one user message, or nothing if it fails."""
        try:
            return self._apply([{"role": "user", "content": content}], **kwargs)
        except Exception:
            return ""

    def _message(self, message: Message) -> Json:
        role = "system" if message.role == "developer" else message.role
        optional: Json = {}
        if message.name:
            optional["name"] = message.name
        if message.tool_call_id:
            optional["tool_call_id"] = message.tool_call_id
        if message.tool_calls:
            optional["tool_calls"] = [_tool_call(call) for call in message.tool_calls]
        return {"role": role, "content": self._content(message), **self._escaped(optional)}

    def _content(self, message: Message) -> str | list[Json]:
        parts = message.parts or ("",)
        texts = [part for part in parts if isinstance(part, str)]
        # Templates that take lists from users often take only strings from the other roles.
        prefers_list = self._takes_lists and len(parts) > 1 and message.role == "user"
        if self._takes_strings and len(texts) == len(parts) and not prefers_list:
            return self._tokenizer.escape("\n".join(texts))
        return [self._part(part) for part in parts]

    def _part(self, part: str | MediaPart) -> Json:
        if isinstance(part, str):
            return _text_part(self._tokenizer.escape(part))
        assert self._planner is not None  # Otherwise the request's media were refused.
        return self._planner.template_part(part.kind)

    def _tool(self, tool: Tool) -> Json:
        return {"type": "function", "function": self._escaped(tool.model_dump(exclude_none=True))}

    def _escaped(self, value: Any) -> Any:
        """A JSON value with every string in it escaped."""
        match value:
            case str():
                return self._tokenizer.escape(value)
            case list():
                return [self._escaped(item) for item in value]
            case dict():
                return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        return value


def _text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def _tool_call(call: ToolCall) -> Json:
    """Templates expect the arguments as an object, where the API has them as text."""
    try:
        arguments = json.loads(call.arguments or "{}")
    except (ValueError, RecursionError):
        raise ValueError(
            f"a tool call's arguments are not JSON: {quoted(call.arguments)}"
        ) from None
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _read_override(given: str) -> str:
    """--chat-template is either the template itself or the path of a file that holds it."""
    if "{{" in given or "{%" in given:
        return given
    try:
        return Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"--chat-template is {given!r}, which cannot be read: {error}") from None
