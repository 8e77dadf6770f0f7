"""Whether a request's reasoning is separated from its answer, and where its prompt leaves off."""

from tectum.gateway.output.reasoning import Thinking, phase_after, pick_reasoning_format
from tectum.gateway.prompt.tokenizer import ChatTokenizer
from tectum.gateway.request import Conversation, GenerationOptions, GenerationRequest
from tectum.models.spec import DecoderSpec
from tectum.runtime.errors import InvalidRequest


class ThinkingPolicy:
    def __init__(
        self, parser_name: str | None, template: str, tokenizer: ChatTokenizer, spec: DecoderSpec
    ) -> None:
        self._format = pick_reasoning_format(parser_name, template)
        self._tokenizer = tokenizer.backend
        # A gRPC client that was built before there was a field for reasoning would lose it without
        # a sign. Such a client can only have used a dense attention model, and never with the flag.
        self._may_have_old_clients = not (parser_name or spec.recurrent or spec.experts)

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

    def after(self, conversation: Conversation, prompt: str) -> Thinking | None:
        """None if all that the model writes is to be the answer."""
        separates = conversation.separate_reasoning
        if separates is None:
            separates = not self._may_have_old_clients
        format = self._format
        if format is None or not separates:
            return None
        begun_answer = ""
        if conversation.continue_final_message:
            parts = conversation.messages[-1].parts
            begun_answer = "\n".join(part for part in parts if isinstance(part, str))
        return Thinking(
            format,
            phase_after(format, prompt, begun_answer),
            start_token_id=self._tokenizer.token_to_id(format.start_tag),
            end_token_id=self._tokenizer.token_to_id(format.end_tag),
        )


def thinking_budget(options: GenerationOptions, max_model_len: int) -> int | None:
    """None also for a budget that cannot be reached, which saves the request a grammar."""
    budget = options.thinking_token_budget
    if budget is None or not 0 <= budget < (options.max_tokens or max_model_len):
        return None
    return budget
