"""Whether a request's reasoning is separated from its answer, and where its prompt leaves off."""

from tectum.gateway.output.reasoning import QWEN3, Thinking, phase_after, pick_reasoning_format
from tectum.gateway.prompt.tokenizer import ChatTokenizer
from tectum.gateway.request import Conversation, GenerationOptions, GenerationRequest
from tectum.models.spec import DecoderSpec
from tectum.runtime.errors import InvalidRequest


class ThinkingPolicy:
    def __init__(
        self, parser_name: str | None, template: str, tokenizer: ChatTokenizer, spec: DecoderSpec
    ) -> None:
        self._format = pick_reasoning_format(parser_name, template)
        self._tokenizer = tokenizer
        self.has_format = self._format is not None
        # A gRPC client that was built before there was a field for reasoning would lose it without
        # a sign. Such a client can only have used a dense attention model with Qwen's tags, and
        # never with the flag.
        is_old_model = self._format is QWEN3 and not (spec.recurrent or spec.experts)
        self._may_have_old_clients = is_old_model and not parser_name

    def check(self, request: GenerationRequest) -> None:
        """Refuse the options that cannot be honoured, because no thinking is told apart."""
        prompt = request.prompt
        has_budget = request.options.thinking_token_budget not in (None, -1)
        if not has_budget and request.options.include_reasoning:
            return
        option = "thinking_token_budget" if has_budget else "include_reasoning"
        if not isinstance(prompt, Conversation):
            raise InvalidRequest(f"{option} cannot be used without messages")
        if prompt.separate_reasoning is False:
            raise InvalidRequest(f"{option} cannot be used when separate_reasoning is false")
        if has_budget and self._format is None:
            raise InvalidRequest(
                f"{option} needs a format of thinking, and none is known (--reasoning-parser)"
            )

    def with_begun_thinking(self, conversation: Conversation, rendered: str) -> str:
        """Lets a message that is continued begin with thinking, even if its tags are special.

        Those two tags are the only text of a chat that becomes control tokens.
        """
        begun = _begun_answer(conversation).lstrip()
        format = self._format
        is_models = conversation.messages[-1].role == "assistant"
        if not (format and is_models and begun.startswith(format.start_tag)):
            return rendered
        start, end = map(self._tokenizer.escape, (format.start_tag, format.end_tag))
        before, *pieces = rendered.rsplit(start, begun.count(format.start_tag))
        if not pieces:
            return rendered
        return before + format.start_tag + start.join(pieces).replace(end, format.end_tag, 1)

    def after(self, conversation: Conversation, prompt: str) -> Thinking | None:
        """None if all that the model writes is to be the answer."""
        separates = conversation.separate_reasoning
        if separates is None:
            separates = not self._may_have_old_clients
        format = self._format
        if format is None or not separates:
            return None
        return Thinking(
            format,
            phase_after(format, prompt, _begun_answer(conversation)),
            start_token_id=self._tokenizer.backend.token_to_id(format.start_tag),
            end_token_id=self._tokenizer.backend.token_to_id(format.end_tag),
        )


def _begun_answer(conversation: Conversation) -> str:
    if not conversation.continue_final_message:
        return ""
    return "\n".join(part for part in conversation.messages[-1].parts if isinstance(part, str))


def thinking_budget(options: GenerationOptions, max_model_len: int) -> int | None:
    """None also for a budget that cannot be reached, which saves the request a grammar."""
    budget = options.thinking_token_budget
    if budget is None or not 0 <= budget < (options.max_tokens or max_model_len):
        return None
    return budget
