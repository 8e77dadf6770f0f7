"""What the answers of `Generate` and of `Watch` have in common."""

from collections.abc import Sequence

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer

from tectum.gateway.output.detokenizer import TokenBytes
from tectum.protocol.sampling import Finish, Token
from tectum.runtime.threads import in_slices
from tectum.v1 import inference_pb2 as api

FINISH_REASONS = {
    Finish.STOP: api.FINISH_REASON_STOP,
    Finish.LENGTH: api.FINISH_REASON_LENGTH,
    Finish.TOOL_CALLS: api.FINISH_REASON_TOOL_CALLS,
}

_LOGPROBS_PER_SLICE = 32


def token_logprobs(token: Token, token_bytes: TokenBytes) -> api.TokenLogprobs:
    top = [_logprob(*alternative, token_bytes) for alternative in token.alternatives]
    return api.TokenLogprobs(chosen=_logprob(token.id, token.logprob, token_bytes), top=top)


async def add_logprobs(
    field: RepeatedCompositeFieldContainer[api.TokenLogprobs],
    tokens: Sequence[Token],
    token_bytes: TokenBytes,
) -> None:
    """For so many tokens that other streams must be served in between."""
    async for some in in_slices(tokens, _LOGPROBS_PER_SLICE):
        field.extend(token_logprobs(token, token_bytes) for token in some)


def _logprob(token_id: int, logprob: float, token_bytes: TokenBytes) -> api.Logprob:
    text, exact = token_bytes.text_and_bytes(token_id)
    return api.Logprob(token_id=token_id, token=text, token_bytes=exact, logprob=logprob)
