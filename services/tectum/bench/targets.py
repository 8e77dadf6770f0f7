"""The two kinds of server. Each streams one answer, and notes when its chunks arrive."""

import json
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Protocol

import httpx

from tectum.bench.workloads import BenchRequest
from tectum.client import AsyncClient, RequestError, SamplingParams
from tectum.v1.inference_pb2 import GenerateResponse

_TEXT_FIELDS = ("content", "reasoning", "reasoning_content", "tool_calls", "text")


@dataclass
class Sample:
    sent_at: float
    chunk_times: list[float] = field(default_factory=list)
    ended_at: float = 0.0
    prompt_tokens: int = 0
    output_tokens: int = 0
    error: str = ""


class Target(Protocol):
    async def ask(self, request: BenchRequest, sample: Sample) -> None: ...

    async def close(self) -> None: ...


class OpenAiTarget:
    def __init__(self, url: str, model: str, api_key: str | None) -> None:
        self._model = model
        self._insists_on_model = bool(model)  # Otherwise a replayed request keeps its own.
        self._http = httpx.AsyncClient(
            base_url=url.rstrip("/").removesuffix("/v1"),
            headers={"authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=None,
            limits=httpx.Limits(max_connections=None),
            trust_env=False,
        )

    async def ask(self, request: BenchRequest, sample: Sample) -> None:
        try:
            await self._stream(request, sample)
        except (httpx.HTTPError, ValueError, LookupError, TypeError, AttributeError) as error:
            sample.error = f"{type(error).__name__}: {error}"

    async def _stream(self, request: BenchRequest, sample: Sample) -> None:
        if not self._model:
            models = (await self._http.get("/v1/models")).raise_for_status()
            self._model = models.json()["data"][0]["id"]
        body = {
            "model": self._model,
            **request.body,
            **({"model": self._model} if self._insists_on_model else {}),
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        async with self._http.stream("POST", request.route, json=body) as response:
            if response.status_code != 200:
                await response.aread()
                sample.error = f"HTTP {response.status_code}: {response.text}"
                return
            async for line in response.aiter_lines():
                if not line.startswith("data:") or line.endswith("[DONE]"):
                    continue
                event = json.loads(line.removeprefix("data:"))
                if "error" in event:
                    sample.error = str(event["error"])
                deltas = [choice.get("delta", choice) for choice in event.get("choices", ())]
                if any(delta.get(field) for delta in deltas for field in _TEXT_FIELDS):
                    sample.chunk_times.append(time.perf_counter())
                if usage := event.get("usage"):
                    sample.prompt_tokens = usage["prompt_tokens"]
                    sample.output_tokens = usage["completion_tokens"]
        if not (sample.output_tokens or sample.error):
            sample.error = "the stream ended with no usage"

    async def close(self) -> None:
        await self._http.aclose()


class GrpcTarget:
    def __init__(self, address: str, model: str, api_key: str | None) -> None:
        self._model = model
        self._client = AsyncClient(address, api_key=api_key)

    async def ask(self, request: BenchRequest, sample: Sample) -> None:
        """Only for a synthetic request, whose other fields are all of sampling."""
        fields = dict(request.body)
        messages = fields.pop("messages")
        sampling = SamplingParams(**fields)
        await time_chat(self._client.stream_chat(messages, sampling, model=self._model), sample)

    async def close(self) -> None:
        await self._client.close()


async def time_chat(responses: AsyncIterator[GenerateResponse], sample: Sample) -> None:
    try:
        async for response in responses:
            if response.token_ids:
                sample.chunk_times.append(time.perf_counter())
            sample.prompt_tokens = response.usage.prompt_tokens
            sample.output_tokens = response.usage.completion_tokens
    except RequestError as error:
        sample.error = f"{error.code}: {error}"
