"""Every flag, declared once: its default, its parser, its help and the services that read it."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

from tectum.runtime.errors import StartupError
from tectum.runtime.flag_types import (
    address,
    api_key,
    boolean,
    byte_count,
    folder,
    integer,
    item_limits,
    json_object,
    named_path,
    number,
    one_of,
    token_count,
)

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


class Role(enum.Flag):
    GATEWAY = enum.auto()
    ENCODER = enum.auto()
    DECODE = enum.auto()


_GATEWAY, _ENCODER, _DECODE = Role
_ALL = _GATEWAY | _ENCODER | _DECODE
_SECONDS = number(0.01, 10**6)
_CPU_BUILDS = ("avx512_bf16", "avx512", "avx2", "neon_bf16", "neon", "portable")


@dataclass(frozen=True)
class Flag:
    roles: Role
    parse: Callable[[str], object]
    metavar: str
    help: str
    repeatable: bool = False
    takes_several: bool = False  # After one mention, as in vLLM: --flag a b
    set_by_serve: bool = False
    secret: bool = False  # Kept out of messages, and off the command lines of child processes.


def _flag(default: object, *details: Any, **options: Any) -> Any:
    return field(default=default, metadata={"flag": Flag(*details, **options)})


def _several(*details: Any, **options: Any) -> Any:
    return _flag((), *details, repeatable=True, takes_several=True, **options)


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

    log_format: str = _flag(
        "text", _ALL, one_of("text", "json"), "FORMAT", "text, or json for one object a line"
    )
    otlp_traces_endpoint: str | None = _flag(
        None,
        _ALL,
        str,
        "URL",
        "an OTLP collector: over gRPC, or over HTTP if the URL ends in /v1/traces",
    )
    stall_after: float = _flag(
        10.0, _ALL, _SECONDS, "SECONDS", "report work that has not advanced for this long"
    )
    step_timeout: float = _flag(
        300.0,
        _ENCODER | _DECODE,
        _SECONDS,
        "SECONDS",
        "fail /healthz when one step has run for this long",
    )
    drain_seconds: float = _flag(
        30.0,
        _ALL,
        number(0, 10**6),
        "SECONDS",
        "after SIGTERM, the longest to wait for running calls",
    )
    drain_delay: float = _flag(
        0.0,
        _ALL,
        number(0, 10**6),
        "SECONDS",
        "after SIGTERM, keep taking calls for this long, while routers catch up",
    )
    api_key: tuple[str, ...] = _several(
        _GATEWAY, api_key, "KEY", "clients must send one of these as a bearer token", secret=True
    )
    ssl_certfile: str | None = _flag(
        None, _GATEWAY, str, "FILE", "serve both APIs over TLS with this certificate"
    )
    ssl_keyfile: str | None = _flag(None, _GATEWAY, str, "FILE", "the certificate's private key")
    internal_tls_dir: str | None = _flag(
        None,
        _ALL,
        folder,
        "FOLDER",
        "mutual TLS between the services, from tls.crt, tls.key and ca.crt",
    )
    max_connection_age: float = _flag(
        300.0, _GATEWAY, _SECONDS, "SECONDS", "ask a client to reconnect after this long"
    )
    revision: str | None = _flag(
        None, _ALL, str, "REVISION", "the model's branch, tag or commit on the hub"
    )
    download_dir: str | None = _flag(
        None, _ALL, str, "FOLDER", "where models are downloaded (default: Hugging Face's cache)"
    )

    encoder: tuple[str, ...] = _addresses("an encoder's gRPC address; repeatable")
    decode: tuple[str, ...] = _addresses("a decode service's gRPC address; repeatable")
    discovery: str | None = _flag(
        None,
        _GATEWAY,
        one_of("kubernetes"),
        "SOURCE",
        "kubernetes: find encoders and decode pods through its API",
        set_by_serve=True,
    )
    discovery_selector: str = _flag(
        "app.kubernetes.io/name=tectum",
        _GATEWAY,
        str,
        "LABELS",
        "the labels of those pods",
        set_by_serve=True,
    )
    discovery_namespace: str | None = _flag(
        None,
        _GATEWAY,
        str,
        "NAME",
        "their namespace (default: the gateway's own)",
        set_by_serve=True,
    )
    await_gateway: bool = _flag(
        False,
        _ENCODER | _DECODE,
        boolean,
        "BOOL",
        "stay unready until a gateway has found this pod a partner with its weights",
        set_by_serve=True,
    )
    pod_timeout: float = _flag(
        5.0,
        _GATEWAY | _DECODE,
        _SECONDS,
        "SECONDS",
        "route around a pod that has been silent for this long",
    )
    empty_tier_wait: float = _flag(
        30.0,
        _GATEWAY,
        number(0, 10**6),
        "SECONDS",
        "how long a request waits when no pod can take it",
    )
    max_failovers: int = _flag(
        2, _GATEWAY, integer(0), "N", "pods that a request may lose without advancing"
    )
    include_metrics: tuple[str, ...] = _addresses(
        "the HTTP address of a service whose metrics /metrics should include; repeatable"
    )
    served_model_name: tuple[str, ...] = _several(
        _GATEWAY | _DECODE, str, "NAME", "the model's names in the APIs (default: MODEL)"
    )
    chat_template: str | None = _flag(
        None, _GATEWAY, str, "FILE", "a chat template, or its file (default: the model's)"
    )
    tool_call_parser: str | None = _flag(
        None,
        _GATEWAY,
        one_of("hermes", "llama3_json"),
        "NAME",
        "hermes for Qwen's format, or llama3_json (default: told from the chat template)",
    )
    generation_config: str = _flag(
        "auto",
        _GATEWAY,
        one_of("auto", "vllm"),
        "SOURCE",
        "auto takes sampling defaults from the model; vllm leaves them neutral",
    )
    override_generation_config: dict[str, Any] | None = _flag(
        None, _GATEWAY, json_object, "JSON", "sampling defaults that replace the model's"
    )
    seed: int | None = _flag(
        None,
        _GATEWAY,
        integer(0, 2**64 - 1),
        "N",
        "seeds the requests that have no seed, in order of arrival",
    )

    mm_processor_kwargs: dict[str, Any] | None = _flag(
        None,
        _GATEWAY | _ENCODER,
        json_object,
        "JSON",
        "preprocessing options, which a request may override",
    )
    media_io_kwargs: dict[str, Any] | None = _flag(
        None,
        _GATEWAY,
        json_object,
        "JSON",
        'video sampling, such as {"video": {"num_frames": 32}}; -1 lifts the cap on frames',
    )
    limit_mm_per_prompt: dict[str, int] | None = _flag(
        None,
        _GATEWAY,
        item_limits,
        "JSON",
        'the most items in a request, such as {"image": 4} (default: 999 of each kind)',
    )
    allowed_local_media_path: str | None = _flag(
        None, _GATEWAY, folder, "FOLDER", "the folder that file:// URLs may read (default: none)"
    )
    allowed_media_domains: tuple[str, ...] = _several(
        _GATEWAY,
        str,
        "HOST",
        "the only hosts that media is fetched from, public or not (default: any public host)",
    )
    media_fetch_timeout: float = _flag(
        30.0, _GATEWAY, _SECONDS, "SECONDS", "the longest that one download may take"
    )
    max_video_seconds: float = _flag(
        6 * 3600.0, _GATEWAY, number(0.01, 10**7), "SECONDS", "the longest video"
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
        _SECONDS,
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
    quantization: str | None = _flag(
        None,
        _ENCODER | _DECODE,
        one_of("awq", "awq_marlin", "int8"),
        "METHOD",
        "int8 rounds the language model as it loads, on a CPU; awq insists on an AWQ checkpoint",
    )
    device: str = _flag(
        "auto",
        _ENCODER | _DECODE,
        one_of("auto", "cpu", "cuda"),
        "DEVICE",
        "auto, cpu or cuda; auto takes a GPU if there is one",
    )
    kernels: str = _flag(
        "auto",
        _ENCODER | _DECODE,
        one_of("auto", *_CPU_BUILDS, "reference", "gpu", "triton"),
        "NAME",
        f"a C++ build ({', '.join(_CPU_BUILDS)}); reference for plain torch; "
        "gpu; or triton for a GPU without flash-attn",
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
    encoder_batch_tokens: int | None = _flag(
        None,
        _ENCODER,
        integer(1),
        "N",
        "media tokens encoded together; a larger unit runs alone (default: 128, or 2048 on a GPU)",
    )
    upload_store_bytes: int = _flag(2**30, _ENCODER, byte_count, "BYTES", "room for uploaded files")
    upload_seconds: float = _flag(
        900.0, _ENCODER, number(0.01, 10**7), "SECONDS", "how long an upload is kept"
    )

    lora_modules: tuple[str, ...] = _several(
        _GATEWAY | _DECODE,
        named_path,
        "NAME=PATH",
        "PEFT adapters, each a folder or a hub name, chosen by a request's model",
    )
    max_loras: int = _flag(8, _DECODE, integer(1), "N", "adapters in one step")
    max_lora_rank: int | None = _flag(
        None, _DECODE, integer(1), "N", "refuse an adapter of a higher rank"
    )

    tensor_parallel_size: int = _flag(
        1,
        _DECODE,
        integer(1, 64),
        "N",
        "processes, each with a GPU if there are any, that share the model",
    )
    gpu_memory_utilization: float = _flag(
        0.9,
        _DECODE,
        number(0.01, 1),
        "PART",
        "the part of each GPU to fill; under serve, the encoder counts too",
    )
    shares_gpu_with: str | None = _flag(
        None,
        _DECODE,
        address,
        "HOST:PORT",
        "the HTTP address of an encoder whose peak on the GPU is set aside first",
        set_by_serve=True,
    )
    enforce_eager: bool = _flag(
        False, _DECODE, boolean, "BOOL", "do not replay decode steps from CUDA graphs"
    )

    max_model_len: int | None = _flag(
        None, _DECODE, token_count, "N", "tokens of prompt and answer (default: the model's own)"
    )
    max_num_batched_tokens: int | None = _flag(
        None, _DECODE, integer(1), "N", "tokens in one step (default: 512, or 8192 on a GPU)"
    )
    max_num_seqs: int = _flag(256, _DECODE, integer(1), "N", "sequences in one step")
    stream_delay: float = _flag(
        0.04,
        _DECODE,
        number(0, 10),
        "SECONDS",
        "the longest that a token, other than the first or last, waits to travel with the next",
    )
    block_size: int = _flag(16, _DECODE, integer(1), "N", "tokens in a KV block; a multiple of 16")
    kv_cache_memory_bytes: int | None = _flag(
        None,
        _DECODE,
        byte_count,
        "BYTES",
        "the KV cache (default: 16 contexts, up to a quarter of memory; on a GPU, what is left)",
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

    def __post_init__(self) -> None:
        names = [
            *self.model_names,
            *(m.partition("=")[0] for m in self.lora_modules),
        ]
        for name in (name for name in self.adapters if names.count(name) > 1):
            raise StartupError(f"--lora-modules gives the name {name!r}, which is already taken")

    @property
    def model_names(self) -> tuple[str, ...]:
        return self.served_model_name or (self.model,)

    @property
    def adapters(self) -> dict[str, str]:
        return dict(module.split("=", 1) for module in self.lora_modules)


FLAGS: dict[str, Flag] = {f.name: f.metadata["flag"] for f in fields(Settings) if f.metadata}
