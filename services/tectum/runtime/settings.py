"""Every flag, declared once: its default, its parser, its help and the services that read it."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

from tectum.runtime.flag_types import address, byte_count, integer, json_object, number, one_of

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


class Role(enum.Flag):
    GATEWAY = enum.auto()
    ENCODER = enum.auto()
    DECODE = enum.auto()


_GATEWAY, _ENCODER, _DECODE = Role
_ALL = _GATEWAY | _ENCODER | _DECODE


@dataclass(frozen=True)
class Flag:
    roles: Role
    parse: Callable[[str], object]
    metavar: str
    help: str
    repeatable: bool = False
    set_by_serve: bool = False


def _flag(default: object, *details: Any, **options: Any) -> Any:
    return field(default=default, metadata={"flag": Flag(*details, **options)})


def _addresses(help: str) -> Any:
    return _flag((), _GATEWAY, address, "HOST:PORT", help, repeatable=True, set_by_serve=True)


@dataclass(frozen=True)
class Settings:
    model: str = DEFAULT_MODEL

    host: str = _flag("127.0.0.1", _ALL, str, "HOST", "the address to listen on")
    port: int = _flag(8000, _ALL, integer(1, 65535), "PORT", "the HTTP port")
    grpc_port: int = _flag(50051, _ALL, integer(1, 65535), "PORT", "the gRPC port")
    log_level: str = _flag(
        "info", _ALL, one_of("debug", "info", "warning", "error"), "LEVEL", "the least to log"
    )

    encoder: tuple[str, ...] = _addresses("an encoder's gRPC address; repeatable")
    decode: tuple[str, ...] = _addresses("a decode service's gRPC address; repeatable")
    include_metrics: tuple[str, ...] = _addresses(
        "the HTTP address of a service whose metrics /metrics should include; repeatable"
    )
    served_model_name: str | None = _flag(
        None, _GATEWAY, str, "NAME", "the model's name in the APIs (default: MODEL)"
    )
    mm_processor_kwargs: dict[str, Any] | None = _flag(
        None, _GATEWAY, json_object, "JSON", "preprocessing options, which a request may override"
    )
    max_request_bytes: int = _flag(
        256 * 2**20, _GATEWAY, byte_count, "BYTES", "the largest request, media included"
    )
    max_media_pixels: int = _flag(
        2**28, _GATEWAY, integer(1), "N", "the most pixels in an image or a video frame"
    )
    pixel_cache_bytes: int = _flag(
        128 * 2**20, _GATEWAY, byte_count, "BYTES", "resized media kept until an encoder asks"
    )

    max_queued_requests: int = _flag(
        1024, _GATEWAY | _DECODE, integer(0), "N", "live requests allowed beyond --max-num-seqs"
    )
    max_queued_bytes: int = _flag(
        2**30, _GATEWAY | _DECODE, byte_count, "BYTES", "the bytes that live requests may hold"
    )
    max_wait: float = _flag(
        300.0,
        _GATEWAY | _DECODE,
        number(0.01, 10**6),
        "SECONDS",
        "end a request that makes no progress for this long",
    )

    dtype: str = _flag(
        "auto",
        _ENCODER | _DECODE,
        one_of("auto", "bfloat16", "float32", "float", "float16", "half"),
        "DTYPE",
        "auto, bfloat16, float32, float, float16 or half; auto is bfloat16",
    )
    kernels: str = _flag(
        "auto",
        _ENCODER | _DECODE,
        one_of("auto", "avx512_bf16", "avx2", "portable", "reference"),
        "NAME",
        "a C++ build (avx512_bf16, avx2, portable), or reference for plain torch",
    )
    threads: int | None = _flag(
        None,
        _ENCODER | _DECODE,
        integer(1, 1024),
        "N",
        "kernel threads (default: the cores that the cgroup and the affinity mask allow)",
    )

    encoder_cache_bytes: int | None = _flag(
        None,
        _ENCODER,
        byte_count,
        "BYTES",
        "embeddings kept for reuse (default: 512MiB, or two of the largest unit)",
    )
    encoder_batch_tokens: int = _flag(
        128, _ENCODER, integer(1), "N", "media tokens encoded together; a larger unit runs alone"
    )

    max_model_len: int | None = _flag(
        None, _DECODE, integer(2), "N", "tokens of prompt and answer (default: the model's own)"
    )
    max_num_batched_tokens: int = _flag(512, _DECODE, integer(1), "N", "tokens in one step")
    max_num_seqs: int = _flag(256, _DECODE, integer(1), "N", "sequences in one step")
    block_size: int = _flag(16, _DECODE, integer(1), "N", "tokens in a KV block; a multiple of 16")
    kv_cache_memory_bytes: int | None = _flag(
        None,
        _DECODE,
        byte_count,
        "BYTES",
        "the KV cache (default: 16 full contexts, or a quarter of memory if that is less)",
    )
    swap_space: float = _flag(
        1.0, _DECODE, number(0, 10**5), "GIB", "room for preempted requests; 0 always recomputes"
    )
    embedding_window_bytes: int | None = _flag(
        None,
        _DECODE,
        byte_count,
        "BYTES",
        "embeddings held until they are prefilled (default: 64MiB, or two of the largest unit)",
    )


FLAGS: dict[str, Flag] = {f.name: f.metadata["flag"] for f in fields(Settings) if f.metadata}
