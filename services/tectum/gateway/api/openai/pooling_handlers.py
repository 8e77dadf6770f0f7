"""What answers /v1/embeddings and /v1/rerank."""

import base64
import time
from collections.abc import Sequence

from tectum.gateway.api.http.connection import Connection
from tectum.gateway.api.http.lazy_json import LazyArray
from tectum.gateway.api.http.usage import media_details
from tectum.gateway.api.openai.pooling_bodies import EmbeddingCall, RerankCall
from tectum.gateway.context import RequestContext
from tectum.gateway.gateway import Gateway
from tectum.gateway.generation.pooling import PooledPrompt
from tectum.gateway.generation.usage import Usage
from tectum.gateway.output.pooling import ranking
from tectum.gateway.prompt.pooling import PoolingPrompts
from tectum.gateway.request import Json


async def embed(
    gateway: Gateway, call: EmbeddingCall, connection: Connection, context: RequestContext
) -> None:
    embedded = await gateway.embed(call.rendered, context)

    def entry(index: int) -> Json:
        vector = embedded[index].vector
        if call.as_base64:
            embedding: object = base64.b64encode(vector.astype("<f4").tobytes()).decode()
        else:
            embedding = vector.tolist()
        about = _about_its_media(embedded[index].usage)
        return {"object": "embedding", "index": index, "embedding": embedding, **about}

    await connection.send_json(
        {
            "id": f"embd-{context.id}",
            "object": "list",
            "created": int(time.time()),
            "data": LazyArray(map(entry, range(len(embedded))), step=1),
            **_model_and_usage(gateway, call.rendered.prompts, embedded),
        }
    )


async def rerank(
    gateway: Gateway, call: RerankCall, connection: Connection, context: RequestContext
) -> None:
    scored = await gateway.pool(call.rendered.prompts, context)

    def entry(index: int, score: float) -> Json:
        document = {"document": {"text": call.texts[index]}} if call.texts else {}
        about = _about_its_media(scored[index].usage)
        return {"index": index, "relevance_score": score, **document, **about}

    best_first = ranking([document.vector for document in scored], call.rendered.top_n)
    await connection.send_json(
        {
            "id": f"rerank-{context.id}",
            "results": LazyArray((entry(*ranked) for ranked in best_first), step=1),
            **_model_and_usage(gateway, call.rendered.prompts, scored),
        }
    )


def _about_its_media(usage: Usage) -> Json:
    details = media_details([usage])
    return {"prompt_tokens_details": details} if details else {}


def _model_and_usage(
    gateway: Gateway, prompts: PoolingPrompts, results: Sequence[PooledPrompt]
) -> Json:
    tokens = sum(result.usage.prompt_tokens for result in results)
    cached = sum(result.usage.cached_tokens for result in results)
    return {
        "model": prompts.requests[0].options.model or gateway.model_names[0],
        "usage": {
            "prompt_tokens": tokens,
            "total_tokens": tokens,
            "prompt_tokens_details": {"cached_tokens": cached},
        },
    }
