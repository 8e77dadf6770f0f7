"""A conversation as the text that the model's chat template makes of it, with nothing lost."""

import inspect
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tectum.gateway.prompt import gemma_template
from tectum.gateway.prompt.adaptations import ADAPTATIONS, Adaptation, Draft, adapted
from tectum.gateway.prompt.dry_run import PROBE, DryRun, probe_tool
from tectum.gateway.prompt.gemma_tools import fully_shown
from tectum.gateway.prompt.template_input import ContentFormat, TemplateInput, text_part
from tectum.gateway.prompt.tokenizer import ChatTokenizer
from tectum.gateway.prompt.tools_as_text import with_tools_as_text
from tectum.gateway.request import Conversation, Json, Message, Tool
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.planner import Planner
from tectum.runtime.errors import InvalidRequest, StartupError, quoted


class _TemplateError(Exception):
    """The template raised an error, or failed as any program can."""


class ChatTemplate:
    def __init__(
        self,
        checkpoint: Checkpoint,
        override: str | None,
        tokenizer: ChatTokenizer,
        planner: Planner[Any] | None,
        default_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """A model that takes only text has no planner."""
        self._tokenizer = tokenizer
        self._placeholders = planner.placeholders if planner else {}
        self._source = (
            (override and _read_override(override))
            or checkpoint.read_json("chat_template.json").get("chat_template")
            or tokenizer.hf.chat_template
        )
        self._is_gemma4 = isinstance(self._source, str) and gemma_template.is_gemma4(self._source)
        if self._is_gemma4:
            self._source = gemma_template.in_linear_time(self._source)
        self._reserved_kwargs = {
            "messages",
            *inspect.signature(tokenizer.hf.apply_chat_template).parameters,
            *tokenizer.hf.special_tokens_map,
        }
        self._default_kwargs = default_kwargs or {}
        if reserved := self._reserved_kwargs & self._default_kwargs.keys():
            raise StartupError(f"--default-chat-template-kwargs cannot set {quoted(min(reserved))}")
        self._input = TemplateInput(tokenizer, self._probe_content_format(planner))

        content = "?" if self._input.format.takes_strings else [text_part("?")]
        with_tools = self._probe(content, tools=[self._input.tool(probe_tool(PROBE))])
        # What the template tells the model about calling tools. Empty if it knows nothing of them.
        self.tool_instructions = with_tools if PROBE in with_tools else ""

    @property
    def source(self) -> str:
        """The template's text, or that of all of them if the model has several."""
        return str(self._source or "")

    def render(self, conversation: Conversation) -> str:
        """The prompt, in which all of the client's text is escaped."""
        if not self._source:
            raise InvalidRequest(
                "the model has no chat template (--chat-template); send a raw prompt instead"
            )
        if reserved := self._reserved_kwargs & (conversation.chat_template_kwargs or {}).keys():
            raise InvalidRequest(f"chat_template_kwargs cannot set {quoted(min(reserved))}")
        messages = [
            replace(message, role="system") if message.role == "developer" else message
            for message in conversation.messages
        ]
        adaptations = self._choose_adaptations(messages, conversation)
        tools = conversation.tool_use.tools
        draft = adapted(self._draft(messages, tools), adaptations)
        try:
            return self._render(draft, tools, conversation)
        except _TemplateError as error:
            raise InvalidRequest(f"the chat template refused the messages: {error}") from None

    def _choose_adaptations(
        self, messages: Sequence[Message], conversation: Conversation
    ) -> list[Adaptation]:
        """Add adaptations until everything arrives, and then drop those that were not needed."""
        run = DryRun(messages, conversation.tool_use.tools, self._placeholders)
        unadapted = draft = self._draft(run.messages, run.tools)
        untried = iter(ADAPTATIONS)
        chosen: list[Adaptation] = []
        while self._fault(run, draft, conversation):
            adaptation = next((a for a in untried if a(draft) != draft), None)
            if adaptation is None:
                raise self._refusal(messages, conversation)
            chosen.append(adaptation)
            draft = adaptation(draft)
        for index in reversed(range(len(chosen) - 1)):
            fewer = chosen[:index] + chosen[index + 1 :]
            if not self._fault(run, adapted(unadapted, fewer), conversation):
                chosen = fewer
        return chosen

    def _refusal(self, messages: Sequence[Message], conversation: Conversation) -> InvalidRequest:
        """It names the first message at which the conversation cannot be rendered any more."""

        def fault_of_first(count: int) -> str | None:
            is_whole = count == len(messages)
            run = DryRun(
                messages[:count] or [Message("user", ("?",))],
                conversation.tool_use.tools,
                self._placeholders,
            )
            draft = adapted(self._draft(run.messages, run.tools), ADAPTATIONS)
            continues = conversation.continue_final_message and is_whole
            return self._fault(run, draft, replace(conversation, continue_final_message=continues))

        if fault := fault_of_first(0):
            return InvalidRequest(f"the chat template cannot render any message: {fault}")
        count = bisect_left(range(len(messages)), True, lo=1, key=lambda n: bool(fault_of_first(n)))
        index = count - 1
        refusal = InvalidRequest(
            f"the chat template cannot render messages[{index}], whose role is "
            f"{conversation.messages[index].role}: {fault_of_first(count)} (--chat-template)"
        )
        refusal.param = f"messages.{index}"
        return refusal

    def _fault(self, run: DryRun, draft: Draft, conversation: Conversation) -> str | None:
        try:
            return run.fault(self._render(draft, run.tools, conversation))
        except _TemplateError as error:
            return str(error)

    def _draft(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Draft:
        if self.tool_instructions:
            return Draft(tuple(messages))
        return Draft(with_tools_as_text(messages, tools))

    def _render(self, draft: Draft, tools: Sequence[Tool], conversation: Conversation) -> str:
        """Of the conversation, only its settings are used."""
        if self._is_gemma4:
            draft = replace(draft, messages=gemma_template.prepared(draft.messages))
            tools = [fully_shown(tool, self._tokenizer.disguise) for tool in tools]
        offered = [self._input.tool(tool) for tool in tools] if self.tool_instructions else []
        kwargs = {**self._default_kwargs, **(conversation.chat_template_kwargs or {})}
        rendered = self._apply(
            self._input.messages(draft),
            tools=offered or None,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
            **{name: self._input.escaped(value) for name, value in kwargs.items()},
        )
        return gemma_template.mended(rendered) if self._is_gemma4 else rendered

    def _apply(self, messages: list[Json], /, **kwargs: Any) -> str:
        # Several named templates come as a dict, from which transformers picks one itself.
        source = self._source if isinstance(self._source, str) else None
        apply = self._tokenizer.hf.apply_chat_template
        try:
            return str(apply(messages, chat_template=source, tokenize=False, **kwargs))
        except Exception as error:
            reason = self._tokenizer.unescape(str(error))[:300]
            raise _TemplateError(reason or type(error).__name__) from None

    def _probe(self, content: object, **kwargs: Any) -> str:
        """What the template makes of one user message, or nothing if it fails."""
        try:
            return self._apply([{"role": "user", "content": content}], **kwargs)
        except _TemplateError:
            return ""

    def _probe_content_format(self, planner: Planner[Any] | None) -> ContentFormat:
        """Given the wrong format, a template drops the text, or prints the list as Python does."""
        from_list = self._probe([text_part(PROBE)])
        parts = (
            {kind: planner.template_part(kind) for kind in planner.unit_tokens} if planner else {}
        )
        texts = {}
        for kind, part in parts.items():
            around = self._probe([text_part(PROBE), part, text_part(PROBE)]).split(PROBE)
            if len(around) == 3 and any(text in around[1] for text in self._placeholders):
                texts[kind] = around[1]
        takes_lists = PROBE in from_list and "'type'" not in from_list
        return ContentFormat(
            takes_strings=PROBE in self._probe(PROBE),
            takes_lists=takes_lists,
            media_parts=parts,
            media_texts=texts if takes_lists else {},
        )


def _read_override(given: str) -> str:
    """--chat-template is either the template itself or the path of a file that holds it."""
    if "{{" in given or "{%" in given:
        return given
    try:
        return Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"--chat-template is {given!r}, which cannot be read: {error}") from None
