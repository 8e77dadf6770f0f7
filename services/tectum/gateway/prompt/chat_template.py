"""A conversation as the text that the model's chat template makes of it."""

import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tectum.gateway.output.tools.plain_turns import as_plain_turns
from tectum.gateway.prompt.tokenizer import ChatTokenizer
from tectum.gateway.request import Conversation, Json, MediaPart, Message, Tool
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.planner import MediaKind
from tectum.runtime.errors import InvalidRequest, StartupError, quoted

_PROBE = "probe_3f9c"


class ChatTemplate:
    def __init__(
        self,
        checkpoint: Checkpoint,
        override: str | None,
        tokenizer: ChatTokenizer,
        media_part: Callable[[MediaKind], Json],
    ) -> None:
        self._tokenizer = tokenizer
        self._media_part = media_part
        self._source = (
            (override and _read_override(override))
            or checkpoint.read_json("chat_template.json").get("chat_template")
            or tokenizer.hf.chat_template
        )
        apply = tokenizer.hf.apply_chat_template
        self._reserved = {
            "messages",
            *inspect.signature(apply).parameters,
            *tokenizer.hf.special_tokens_map,
        }
        # Given a shape that it does not expect, a template drops the text or prints Python.
        self._takes_strings = _PROBE in self._try(_PROBE)
        as_list = self._try([{"type": "text", "text": _PROBE}])
        self._takes_lists = _PROBE in as_list and "'type'" not in as_list
        tools = [self._tool(Tool(name=_PROBE, description="", parameters={"type": "object"}))]
        with_tools = self._try(
            "?" if self._takes_strings else [{"type": "text", "text": "?"}], tools=tools
        )
        # What the template tells the model about calling tools. Empty if it knows nothing of them.
        self.tool_instructions = with_tools if _PROBE in with_tools else ""

    def render(self, conversation: Conversation) -> str:
        if not self._source:
            raise InvalidRequest(
                "the model has no chat template (--chat-template); send a raw prompt instead"
            )
        variables = conversation.template_variables or {}
        for name in self._reserved & variables.keys():
            raise InvalidRequest(f"chat_template_kwargs cannot set {quoted(name)}")
        messages, tools = conversation.messages, conversation.tool_use.tools
        if not self.tool_instructions:
            messages, tools = as_plain_turns(messages, conversation.tool_use), ()
        try:
            return self._apply(
                [self._message(message) for message in messages],
                tools=[self._tool(tool) for tool in tools] or None,
                add_generation_prompt=conversation.add_generation_prompt,
                continue_final_message=conversation.continue_final_message,
                **{name: self._escaped(value) for name, value in variables.items()},
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            reason = self._tokenizer.unescape(str(error))[:300]
            raise InvalidRequest(f"the chat template refused the messages: {reason}") from None

    def _apply(self, messages: list[Json], **arguments: Any) -> str:
        # Several named templates come as a dict, from which transformers picks.
        source = self._source if isinstance(self._source, str) else None
        apply = self._tokenizer.hf.apply_chat_template
        return str(apply(messages, chat_template=source, tokenize=False, **arguments))

    def _try(self, content: object, **arguments: Any) -> str:
        try:
            return self._apply([{"role": "user", "content": content}], **arguments)
        except Exception:
            return ""

    def _message(self, message: Message) -> Json:
        role = "system" if message.role == "developer" else message.role
        names = {"name": message.name, "tool_call_id": message.tool_call_id}
        result: Json = {key: value for key, value in names.items() if value}
        if message.tool_calls:
            result["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": _parsed(call.arguments)},
                }
                for call in message.tool_calls
            ]
        return {"role": role, "content": self._content(message), **self._escaped(result)}

    def _content(self, message: Message) -> str | list[Json]:
        escape, parts = self._tokenizer.escape, message.parts or ("",)
        texts = [part for part in parts if isinstance(part, str)]
        # Templates that take lists from users often take only strings from the other roles.
        as_list = self._takes_lists and len(parts) > 1 and message.role == "user"
        if self._takes_strings and len(texts) == len(parts) and not as_list:
            return escape("\n".join(texts))
        return [
            self._media_part(part.kind)
            if isinstance(part, MediaPart)
            else {"type": "text", "text": escape(part)}
            for part in parts
        ]

    def _tool(self, tool: Tool) -> Json:
        return {"type": "function", "function": self._escaped(tool.model_dump(exclude_none=True))}

    def _escaped(self, value: Any) -> Any:
        match value:
            case str():
                return self._tokenizer.escape(value)
            case list():
                return [self._escaped(item) for item in value]
            case dict():
                return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        return value


def _parsed(arguments: str) -> Any:
    try:
        return json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        raise ValueError(f"a tool call's arguments are not JSON: {quoted(arguments)}") from None


def _read_override(given: str) -> str:
    """A file, or the template itself."""
    if "{{" in given or "{%" in given:
        return given
    try:
        return Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"--chat-template is {given!r}, which cannot be read: {error}") from None
