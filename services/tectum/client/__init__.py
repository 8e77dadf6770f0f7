"""Python clients: `Client` and `AsyncClient` for a server, and `LLM`, which runs its own."""

from tectum.client.async_watch import AsyncWatchSession
from tectum.client.clients import AsyncClient, Client
from tectum.client.llm import LLM
from tectum.client.media import Document, Image, Video, fetch_image
from tectum.client.outputs import CompletionOutput, Logprob, RequestOutput
from tectum.client.pooling import EmbeddingOutput, EmbeddingRequestOutput, RankedDocument
from tectum.client.sampling_params import SamplingParams, StructuredOutputsParams
from tectum.client.structured import TruncatedAnswer, UnparsedAnswer
from tectum.client.watch import WatchSession
from tectum.client.watch_messages import FrameEvent, WatchAnswer, WatchDelta
from tectum.runtime.errors import (
    ContextLengthExceeded,
    InvalidRequest,
    NotFound,
    Overloaded,
    RequestError,
    StartupError,
    Unauthenticated,
    Unavailable,
)

__all__ = [
    "LLM",
    "AsyncClient",
    "AsyncWatchSession",
    "Client",
    "CompletionOutput",
    "ContextLengthExceeded",
    "Document",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "FrameEvent",
    "Image",
    "InvalidRequest",
    "Logprob",
    "NotFound",
    "Overloaded",
    "RankedDocument",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "StartupError",
    "StructuredOutputsParams",
    "TruncatedAnswer",
    "Unauthenticated",
    "Unavailable",
    "UnparsedAnswer",
    "Video",
    "WatchAnswer",
    "WatchDelta",
    "WatchSession",
    "fetch_image",
]
