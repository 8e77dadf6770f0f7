"""`LLM`: offline inference in vLLM's calling style, on a server of its own."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from typing import Any, Self, TypeVar, Unpack

from rich.console import Console
from rich.progress import track

from tectum.client.clients import Client
from tectum.client.local_server import LocalServer
from tectum.client.outputs import RequestOutput
from tectum.client.pooling import (
    Content,
    Embeddable,
    EmbeddingRequestOutput,
    EmbedOptions,
    RankedDocument,
    RerankOptions,
    as_inputs,
)
from tectum.client.requests import ChatOptions, Messages, Prompt, RequestOptions
from tectum.client.sampling_params import SamplingParams
from tectum.client.structured import Parsed, parsed, with_schema
from tectum.runtime.errors import InvalidRequest, Overloaded
from tectum.runtime.settings import DEFAULT_MODEL

T = TypeVar("T")

_MAX_IN_FLIGHT = 256
_RETRY_SECONDS = 0.2

Sampling = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """Every flag of `tectum serve` is a keyword: `LLM(model, max_model_len=4096)`.

    Its processes end with `close`, with the object, or with this process, however that ends.
    """

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **flags: Any) -> None:
        self._server = LocalServer(os.fspath(model), flags)
        self._address = self._server.grpc_address
        self._api_key = self._server.api_key

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._server.close()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Sampling = None,
        *,
        use_tqdm: bool = True,
        **options: Unpack[RequestOptions],
    ) -> list[RequestOutput]:
        is_one = isinstance(prompts, str | Mapping) or (prompts and isinstance(prompts[0], int))
        return self._generate(
            partial(Client.generate, **options),
            [prompts] if is_one else prompts,
            sampling_params,
            use_tqdm,
        )

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Sampling = None,
        *,
        use_tqdm: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[RequestOutput]:
        is_one = messages and isinstance(messages[0], Mapping)
        return self._generate(
            partial(Client.chat, **options),
            [messages] if is_one else messages,
            sampling_params,
            use_tqdm,
        )

    def parse(
        self,
        messages: Messages | Sequence[Messages],
        schema: type[Parsed],
        sampling_params: SamplingParams | None = None,
        *,
        use_tqdm: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[Parsed]:
        """See `Client.parse`."""
        sampling = with_schema(sampling_params, schema)
        answers = self.chat(messages, sampling, use_tqdm=use_tqdm, **options)
        return [parsed(answer, schema) for answer in answers]

    def embed(
        self,
        inputs: Embeddable | Sequence[Embeddable],
        *,
        use_tqdm: bool = True,
        **options: Unpack[EmbedOptions],
    ) -> list[EmbeddingRequestOutput]:
        """Any number of them. See `Client.embed`."""
        calls = [partial(Client.embed, inputs=[one], **options) for one in as_inputs(inputs)]
        return [output for (output,) in self._run(calls, "Embedding", show_progress=use_tqdm)]

    def rerank(
        self, query: Content, documents: Sequence[Content], **options: Unpack[RerankOptions]
    ) -> list[RankedDocument]:
        call = partial(Client.rerank, query=query, documents=documents, **options)
        (ranked,) = self._run([call], "Reranking", show_progress=False)
        return ranked

    def _generate(
        self,
        ask: Callable[..., RequestOutput],
        inputs: Any,
        sampling: Sampling,
        show_progress: bool,
    ) -> list[RequestOutput]:
        if not isinstance(sampling, Sequence):
            sampling = [sampling or SamplingParams()] * len(inputs)
        if len(sampling) != len(inputs):
            raise InvalidRequest(
                f"there are {len(inputs)} prompts and {len(sampling)} sampling_params"
            )

        def answer(prompt: Any, params: SamplingParams, client: Client) -> RequestOutput:
            return ask(client, prompt, params)

        calls = [partial(answer, *job) for job in zip(inputs, sampling, strict=True)]
        return self._run(calls, "Generating", show_progress=show_progress)

    def _run(
        self, calls: Sequence[Callable[[Client], T]], doing: str, *, show_progress: bool
    ) -> list[T]:
        def make(call: Callable[[Client], T]) -> T:
            while True:
                try:
                    return call(client)
                except Overloaded:  # The queue is full of the other calls.
                    time.sleep(_RETRY_SECONDS)

        # The client closes first, which ends the other requests if one has failed.
        with (
            ThreadPoolExecutor(_MAX_IN_FLIGHT) as threads,
            Client(self._address, api_key=self._api_key) as client,
        ):
            answers = [threads.submit(make, call) for call in calls]
            console = Console(stderr=True)
            hidden = not (show_progress and console.is_terminal)
            try:
                for done in track(
                    as_completed(answers),
                    doing,
                    len(answers),
                    console=console,
                    disable=hidden,
                ):
                    done.result()
            finally:
                threads.shutdown(wait=False, cancel_futures=True)
        return [future.result() for future in answers]
