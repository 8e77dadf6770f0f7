"""`Client` and `AsyncClient`: the gRPC API, with Python's types and typed errors."""

import asyncio
import io
import os
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO, Self, Unpack

import grpc

from tectum.client.async_watch import AsyncWatchSession
from tectum.client.channels import CHANNEL_OPTIONS
from tectum.client.media import File
from tectum.client.outputs import RequestOutput, collect
from tectum.client.pooling import (
    Content,
    Embeddable,
    EmbeddingRequestOutput,
    EmbedOptions,
    RankedDocument,
    RerankOptions,
    embed_request,
    embedding_outputs,
    ranked_documents,
    rerank_request,
)
from tectum.client.requests import (
    ChatOptions,
    Messages,
    Prompt,
    RequestOptions,
    chat_request,
    prompt_request,
)
from tectum.client.sampling_params import SamplingParams
from tectum.client.structured import Parsed, parsed, with_schema
from tectum.client.watch import WatchSession
from tectum.client.watch_messages import WatchOptions
from tectum.client.watch_state import ErrorHandler
from tectum.runtime.errors import error_for_code
from tectum.v1 import inference_pb2 as api
from tectum.v1.inference_pb2_grpc import InferenceServiceStub

DEFAULT_ADDRESS = "127.0.0.1:50051"

_CHUNK_BYTES = 2**20


class _BaseClient:
    def __init__(self, api_key: str | None, timeout: float | None) -> None:
        self._metadata = (("authorization", f"Bearer {api_key}"),) if api_key else ()
        self._timeout = timeout


class Client(_BaseClient):
    """Safe to share between threads. `timeout` is each call's deadline, in seconds."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(api_key, timeout)
        self._channel = (
            grpc.secure_channel(address, credentials, CHANNEL_OPTIONS)
            if credentials
            else grpc.insecure_channel(address, CHANNEL_OPTIONS)
        )
        self._stub = InferenceServiceStub(self._channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def generate(
        self,
        prompt: Prompt,
        sampling: SamplingParams | None = None,
        **options: Unpack[RequestOptions],
    ) -> RequestOutput:
        request = prompt_request(prompt, sampling, options)
        return collect(request, self.stream(request))

    def chat(
        self,
        messages: Messages,
        sampling: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> RequestOutput:
        request = chat_request(messages, sampling, options)
        return collect(request, self.stream(request))

    def parse(
        self,
        messages: Messages,
        schema: type[Parsed],
        sampling: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> Parsed:
        """The answer as an object of a pydantic class. `TruncatedAnswer` if it was cut off."""
        return parsed(self.chat(messages, with_schema(sampling, schema), **options), schema)

    def stream_chat(
        self,
        messages: Messages,
        sampling: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> Iterator[api.GenerateResponse]:
        return self.stream(chat_request(messages, sampling, options))

    def stream(self, request: api.GenerateRequest) -> Iterator[api.GenerateResponse]:
        """Closing the iterator cancels the request."""
        call = self._stub.Generate(request, self._timeout, self._metadata)
        try:
            with _typed_errors():
                yield from call
        finally:
            call.cancel()

    def watch(
        self, *, on_error: ErrorHandler | None = None, **options: Unpack[WatchOptions]
    ) -> WatchSession:
        """A live session, for a `with` statement.

        The client's `timeout` bounds its start, each `send`, each `ask` and its `end`, but neither
        the session nor a standing question. An error that ends nothing and has nobody waiting for
        it goes to `on_error`, or else to the log.
        """
        open_call = partial(self._stub.Watch, metadata=self._metadata)
        return WatchSession(open_call, options, self._timeout, on_error)

    def embed(
        self, inputs: Embeddable | Sequence[Embeddable], **options: Unpack[EmbedOptions]
    ) -> list[EmbeddingRequestOutput]:
        """Text alone is a raw prompt. Media, or a list of parts, is a user's message."""
        request = embed_request(inputs, options)
        with _typed_errors():
            return embedding_outputs(self._stub.Embed(request, self._timeout, self._metadata))

    def rerank(
        self, query: Content, documents: Sequence[Content], **options: Unpack[RerankOptions]
    ) -> list[RankedDocument]:
        """Best first."""
        request = rerank_request(query, documents, options)
        with _typed_errors():
            return ranked_documents(self._stub.Rerank(request, self._timeout, self._metadata))

    def upload(self, file: File) -> str:
        """A URL that stands for the file in later requests, until it expires."""
        with _typed_errors(), _opened(file) as chunks:
            return self._stub.Upload(chunks, self._timeout, self._metadata).url

    def tokenize(self, prompt: Prompt) -> list[int]:
        request = api.TokenizeRequest(request=prompt_request(prompt, None, {}))
        with _typed_errors():
            return list(self._stub.Tokenize(request, self._timeout, self._metadata).token_ids)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        request = api.DetokenizeRequest(token_ids=token_ids)
        with _typed_errors():
            return self._stub.Detokenize(request, self._timeout, self._metadata).text

    def models(self) -> list[api.Model]:
        request = api.ListModelsRequest()
        with _typed_errors():
            return list(self._stub.ListModels(request, self._timeout, self._metadata).models)


class AsyncClient(_BaseClient):
    """`Client` for asyncio. Cancelling a task cancels its request."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(api_key, timeout)
        self._channel = (
            grpc.aio.secure_channel(address, credentials, CHANNEL_OPTIONS)
            if credentials
            else grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
        )
        self._stub = InferenceServiceStub(self._channel)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._channel.close()

    async def generate(
        self,
        prompt: Prompt,
        sampling: SamplingParams | None = None,
        **options: Unpack[RequestOptions],
    ) -> RequestOutput:
        request = await asyncio.to_thread(prompt_request, prompt, sampling, options)
        return collect(request, [response async for response in self.stream(request)])

    async def chat(
        self,
        messages: Messages,
        sampling: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> RequestOutput:
        request = await asyncio.to_thread(chat_request, messages, sampling, options)
        return collect(request, [response async for response in self.stream(request)])

    async def parse(
        self,
        messages: Messages,
        schema: type[Parsed],
        sampling: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> Parsed:
        return parsed(await self.chat(messages, with_schema(sampling, schema), **options), schema)

    def stream_chat(
        self,
        messages: Messages,
        sampling: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncIterator[api.GenerateResponse]:
        return self.stream(chat_request(messages, sampling, options))

    async def stream(self, request: api.GenerateRequest) -> AsyncIterator[api.GenerateResponse]:
        call = self._stub.Generate(request, timeout=self._timeout, metadata=self._metadata)
        try:
            with _typed_errors():
                async for response in call:
                    yield response
        finally:
            call.cancel()

    def watch(
        self, *, on_error: ErrorHandler | None = None, **options: Unpack[WatchOptions]
    ) -> AsyncWatchSession:
        open_call = partial(self._stub.Watch, metadata=self._metadata)
        return AsyncWatchSession(open_call, options, self._timeout, on_error)

    async def embed(
        self, inputs: Embeddable | Sequence[Embeddable], **options: Unpack[EmbedOptions]
    ) -> list[EmbeddingRequestOutput]:
        request = await asyncio.to_thread(embed_request, inputs, options)
        with _typed_errors():
            call = self._stub.Embed(request, timeout=self._timeout, metadata=self._metadata)
            return embedding_outputs(await call)

    async def rerank(
        self, query: Content, documents: Sequence[Content], **options: Unpack[RerankOptions]
    ) -> list[RankedDocument]:
        request = await asyncio.to_thread(rerank_request, query, documents, options)
        with _typed_errors():
            call = self._stub.Rerank(request, timeout=self._timeout, metadata=self._metadata)
            return ranked_documents(await call)

    async def upload(self, file: File) -> str:
        with _typed_errors(), _opened(file) as chunks:
            call = self._stub.Upload(chunks, timeout=self._timeout, metadata=self._metadata)
            return (await call).url

    async def tokenize(self, prompt: Prompt) -> list[int]:
        request = api.TokenizeRequest(
            request=await asyncio.to_thread(prompt_request, prompt, None, {})
        )
        with _typed_errors():
            call = self._stub.Tokenize(request, timeout=self._timeout, metadata=self._metadata)
            return list((await call).token_ids)

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        request = api.DetokenizeRequest(token_ids=token_ids)
        with _typed_errors():
            call = self._stub.Detokenize(request, timeout=self._timeout, metadata=self._metadata)
            return (await call).text

    async def models(self) -> list[api.Model]:
        request = api.ListModelsRequest()
        with _typed_errors():
            call = self._stub.ListModels(request, timeout=self._timeout, metadata=self._metadata)
            return list((await call).models)


@contextmanager
def _typed_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as status:
        if status.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
            raise TimeoutError("the call passed its deadline") from None
        raise error_for_code(status.code().name, status.details() or "") from None


@contextmanager
def _opened(file: File) -> Iterator[Iterator[api.UploadRequest]]:
    if isinstance(file, str | os.PathLike):
        with Path(file).expanduser().open("rb") as reader:
            yield _chunks(reader)
    else:
        yield _chunks(io.BytesIO(file))


def _chunks(reader: BinaryIO) -> Iterator[api.UploadRequest]:
    while chunk := reader.read(_CHUNK_BYTES):
        yield api.UploadRequest(data=chunk)
