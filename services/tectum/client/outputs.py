"""Whole answers, in the shape of vLLM's."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field

from tectum.v1 import inference_pb2 as api

FINISH_REASONS = {
    api.FINISH_REASON_STOP: "stop",
    api.FINISH_REASON_LENGTH: "length",
    api.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int | None  # None for a chosen token that is not among the alternatives.
    decoded_token: str


@dataclass
class CompletionOutput:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    tool_calls: list[api.ToolCall] = field(default_factory=list)
    reasoning: str = ""  # What the model thought before `text`. `token_ids` has the tokens of both.

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int] = field(default_factory=list)
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    outputs: list[CompletionOutput] = field(default_factory=list)
    finished: bool = True
    num_cached_tokens: int = 0
    video_frames: list[int] = field(default_factory=list)  # How many of each video were used.
    # The images and videos, by their index, that the server's own limits made smaller.
    scaled_media: list[int] = field(default_factory=list)
    # How many frames of each video were found damaged or lost.
    unreadable_video_frames: list[int] = field(default_factory=list)
    # The images, by their index, whose files are animations. Only the first frame was used.
    animated_images: list[int] = field(default_factory=list)
    num_reasoning_tokens: int = 0  # Of all the outputs together.


def collect(
    request: api.GenerateRequest, responses: Iterable[api.GenerateResponse]
) -> RequestOutput:
    result = RequestOutput(secrets.token_hex(8), request.prompt or None)
    choices: dict[int, CompletionOutput] = {}
    for response in responses:
        _extend(choices.setdefault(response.index, CompletionOutput(response.index)), response)
        result.prompt_token_ids += response.prompt_token_ids
        if response.prompt_logprobs:
            entries = [logprobs_by_token(entry) for entry in response.prompt_logprobs]
            result.prompt_logprobs = [None, *entries]  # The first token has no logprob.
        result.num_cached_tokens = response.usage.cached_tokens
        result.num_reasoning_tokens = response.usage.reasoning_tokens
        result.video_frames = list(response.usage.video_frames)
        result.scaled_media = list(response.usage.scaled_media)
        result.unreadable_video_frames = list(response.usage.unreadable_video_frames)
        result.animated_images = list(response.usage.animated_images)
    result.outputs = [choices[index] for index in sorted(choices)]
    return result


def _extend(choice: CompletionOutput, response: api.GenerateResponse) -> None:
    choice.text += response.text
    choice.reasoning += response.reasoning
    choice.token_ids += response.token_ids
    choice.tool_calls += response.tool_calls
    for entry in response.logprobs:
        choice.logprobs = choice.logprobs or []
        choice.logprobs.append(logprobs_by_token(entry))
        choice.cumulative_logprob = (choice.cumulative_logprob or 0) + entry.chosen.logprob
    choice.finish_reason = FINISH_REASONS.get(response.finish_reason)
    if response.WhichOneof("stop_reason"):
        choice.stop_reason = response.stop_string or response.stop_token_id


def logprobs_by_token(entry: api.TokenLogprobs) -> dict[int, Logprob]:
    ranked = [(None, entry.chosen), *enumerate(entry.top, start=1)]
    return {token.token_id: Logprob(token.logprob, rank, token.token) for rank, token in ranked}
