"""The GPU back end on torch's meta device: each launch is checked or compiled, and none is run."""

import re
import subprocess
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from tectum.decode.engine.runner_api import BlockCopy, CopyKind
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import RegisteredModel
from tectum.protocol.sampling import Sampling
from tectum_kernels import (
    Activation,
    DeltaRuleWeights,
    Fp8Weight,
    Int4Weight,
    KvPages,
    LoraBatch,
    PagedBatch,
    StateBatch,
    StatePages,
)
from tectum_kernels.gpu import (
    GpuBackend,
    attention,
    chunked_delta_rule,
    convolution,
    delta_rule,
    experts,
    fp8_gemm,
    linear,
    lora,
    quantized,
    rowwise,
    sampling,
    states,
)
from tests.support import fine_tunes, tiny_families
from tests.support.offline import TINY_UNITS, Job
from tests.without_gpu.meta_engine import META, MetaEngine

FP8 = torch.float8_e4m3fn
# The most shared memory that a block may have. sm_80 has 163 KiB, but its smaller kin have this.
SHARED_BYTES = {80: 99 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024}
KERNELS = [
    v
    for m in (
        attention,
        chunked_delta_rule,
        convolution,
        delta_rule,
        experts,
        fp8_gemm,
        linear,
        lora,
        quantized,
        rowwise,
        sampling,
        states,
    )
    for v in vars(m).values()
    if isinstance(v, triton.JITFunction)
]
HELPERS = {
    "_columns",
    "_load",
    "_store",
    "_sizes",
    "_find_task",
    "_activate",
    "_plus",
    "_next_adapter",
    "_setting",
    "_penalized",
    "_weights",
    "_pick",
    "_ordered",
    "_kept_weights",
    "_total_kept",
    "_bisect",
    "_draw_filtered",
    "_conv_inputs",
    "softplus",
    "_inverse",
    "_inverse_norms",
    "_precise_dot",
    "_find_chunk",
    "_round_to_tf32",
    "_tile_places",
    "_find_tile",
    "dequantized_tile",
    "decode_fp8",
    "encode_fp8",
    "unscaled_tile",
    "_offset_nibble",
    "state_places",
}


def meta(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device=META)


def batch(sequences, most_rows, sets=1):
    shapes = [(sequences + 1,), (sequences * sets, 9), (sequences * most_rows, 2 * sets)]
    return PagedBatch(*(meta(*shape, dtype=torch.int32) for shape in shapes), most_rows)


def int4_weight(outputs, inputs, group):
    levels, zeros = (meta(outputs, n, dtype=torch.uint8) for n in (inputs, inputs // group))
    return Int4Weight(levels, zeros, zeros.float())


def fp8_weight(outputs, inputs, group):
    scales = meta(outputs, -(-inputs // group), dtype=torch.float32)
    return Fp8Weight(meta(outputs, inputs, dtype=FP8), scales, group)


def launch_dense_layers(backend, head_sizes):
    empty = partial(meta, dtype=backend.dtype)
    for size in head_sizes:
        queries = empty(512, 8 * size)
        pages = KvPages(*empty(2, 2, 64 * 16 * size), 16, size)
        backend.write_cache(*empty(2, 512, 2 * size), empty(512, dtype=torch.int32), pages)
        backend.rotary(queries, *empty(2, 512, size // 2, dtype=torch.float32))
        if size in (72, 80):
            backend.varlen_attention(queries, queries, queries, [512], size)
        else:
            backend.paged_attention(queries, pages, batch(2, 256, sets=2 if size == 64 else 1))
            backend.paged_attention(queries[:4], pages, batch(4, 1))
    ints, floats = partial(meta, dtype=torch.int32), partial(meta, dtype=torch.float32)
    backend.rotary_cos_sin(ints(3, 512), floats(64), ints(64), 1)
    residual, gain = empty(512, 3584, dtype=torch.float32), empty(3584, dtype=torch.float32)
    x = backend.norm(residual, gain, gain, 1e-6)
    backend.norm_heads(x, gain[:128], 1e-6)
    backend.add_norm(residual, residual, gain, 1e-6, 0.5)
    for activation in Activation:
        weights = backend.pack(empty(3584 * (1 + activation.is_gated), 3584), None, activation)
        backend.add_linear(residual, x, weights, residual.new_empty(512, len(weights.weight)))


def launch_the_rest_of_a_step(backend):
    """On the shapes of Qwen2.5-VL-7B: one row's product, two adapters, and the sampler."""
    empty, floats = partial(meta, dtype=backend.dtype), partial(meta, dtype=torch.float32)
    ints, x = partial(meta, dtype=torch.int32), empty(1, 3584)
    loras = backend.pack_loras([(floats(rank, 3584), floats(37888, rank)) for rank in (8, 64)])
    gate_up = backend.pack(empty(37888, 3584), empty(37888), Activation.GATED_SILU)
    backend.linear(x, gate_up, addend=loras(x, LoraBatch(ints(1))))
    backend.sample(floats(4, 152064), meta(4, 9, dtype=torch.float64), ints(256, 152064))


def launch_quantized_layers(backend, weights):
    for weight in weights:
        packed = backend.pack(weight, meta(len(weight), dtype=backend.dtype))
        for rows in (1, 256, 512):
            backend.linear(meta(rows, 3584, dtype=backend.dtype), packed)


def launch_w8a8_layers(backend):
    x = meta(512, 3584, dtype=backend.dtype)
    for group in (128, 3584):
        fp8_gemm.multiply(x, backend.pack(fp8_weight(3584, 3584, group)), 3584, x.dtype)


def launch_paged_attention(backend, size, cache, most_rows):
    """In a block-major pool of 2**35 elements."""
    empty = partial(meta, dtype=backend.dtype)
    pool = meta(2**35, dtype=cache).as_strided((2, 2**35 - 16 * size), (16 * size, 1))
    pages, rows = KvPages(pool, pool, 16, size), 2 * most_rows
    backend.write_cache(*empty(2, rows, 2 * size), empty(rows, dtype=torch.int32), pages)
    backend.paged_attention(empty(rows, 32 * size), pages, batch(2, most_rows))


def launch_recurrent_layers(backend):
    """On the shapes of Qwen3.5-35B-A3B, in a pool of 40 GiB."""
    floats, ints = partial(meta, dtype=torch.float32), partial(meta, dtype=torch.int32)
    state = StatePages(floats(40, 2**17, 2048), 3 * 8192)
    weights = DeltaRuleWeights(floats(32), floats(32), 128)
    for sequences, most_rows in ((4, 1), (2, 256)):
        batch = StateBatch(ints(sequences + 1), *ints(2, sequences, 201), most_rows)
        fused = meta(sequences * most_rows, 12352, dtype=backend.dtype)
        mixed, gate, a, b = fused.split([8192, 4096, 32, 32], 1)
        mixed = backend.causal_conv1d(mixed, floats(4, 8192), state, batch)
        arguments = *mixed.split([2048, 2048, 4096], 1), a, b, weights, state, batch
        out = backend.gated_delta_rule(*arguments)
    delta_rule.gated_delta_rule(*arguments, decodes_only=True)
    states.scatter_states(
        states.gather_states(state, batch.sources, 32, 128, 128), state, batch.targets
    )
    backend.gated_norm_heads(out, gate, floats(128), 1e-6)
    backend.partial_rotary(out, *floats(2, 512, 32), 256)
    backend.sigmoid_gate(out, gate)
    backend.sigmoid_gate(out, floats(512, 1))


def launch_experts(backend):
    """On the shapes of Qwen3.5-35B-A3B: plain, with 4 bits and FP8, and an adapter of rank 2."""
    empty, floats = partial(meta, dtype=backend.dtype), partial(meta, dtype=torch.float32)

    def stack(weight, activation=Activation.NONE):
        one = backend.pack_experts([weight], 1, activation)
        return replace(one, weight=meta(256, *one.weight.shape[1:], dtype=one.weight.dtype))

    gate_up = stack(empty(1024, 2048), Activation.GATED_SILU)
    down = stack(int4_weight(2048, 512, 128))
    for rows in (1, 64, 8192):
        routing = backend.route(floats(rows, 256), 8, renormalize=True)
        x, ids = empty(rows, 2048), routing.expert_ids
        inner = backend.grouped_linear(x, gate_up, ids)
        backend.add_grouped_linear(floats(rows, 2048), inner, down, routing)
    for pairs in (ids[:1], ids):
        backend.grouped_linear(x[: len(pairs)], stack(fp8_weight(1024, 2048, 128)), pairs)
    narrow = backend.grouped_linear(x, stack(empty(2, 2048)), ids)
    backend.grouped_linear(narrow, stack(empty(1024, 2)), ids, torch.float32)


def spilled_bytes(kernel, folder):
    """What each thread keeps on its stack, for want of registers."""
    cubin = folder / "kernel.cubin"
    cubin.write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
    return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


@pytest.fixture
def compiled(monkeypatch, capability):
    """Every launch is compiled for `capability` in place of being run, and joins this list."""
    kernels, run = [], triton.JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )

    def compile_only(*arguments, **options):
        kernel = run(*arguments, **options | {"warmup": True})
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_BYTES[capability], kernel.name
        kernels.append(kernel)

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    return kernels


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("dtype", "head_sizes"),
    [
        (torch.bfloat16, (64, 72, 80, 128, 256)),
        pytest.param(torch.float16, (64, 72, 80, 128, 256), marks=pytest.mark.slow),
        pytest.param(torch.float32, (64, 80, 128, 256), marks=pytest.mark.slow),
    ],
    ids=["bfloat16", "float16", "float32"],
)
def test_every_kernel_compiles_within_the_shared_memory(
    compiled, tmp_path, capability, dtype, head_sizes
):
    backend = GpuBackend(dtype, META)
    backend.generation = capability // 10
    launch_dense_layers(backend, head_sizes)
    launch_paged_attention(backend, 512, dtype, 256)
    launch_paged_attention(backend, 512, FP8, 1)
    dense = len(compiled)
    launch_the_rest_of_a_step(backend)
    launch_quantized_layers(backend, [int4_weight(3584, 3584, 32), fp8_weight(3584, 3584, 128)])
    launch_recurrent_layers(backend)
    launch_experts(backend)
    launch_w8a8_layers(backend)
    expected = {k.__name__ for k in KERNELS} - HELPERS
    if dtype is torch.float32:  # Its prefills take the recurrence.
        expected -= {"_prepare_chunks", "_chunked_delta_rule"}
    assert {kernel.name for kernel in compiled} == expected
    if dtype is not torch.float32:
        # That kernel's tile was chosen by timing it on an H100, although it may spill a little.
        allowed = {"_chunked_delta_rule": 8}
        for kernel in compiled[dense:]:
            assert spilled_bytes(kernel, tmp_path) <= allowed.get(kernel.name, 0), kernel.name


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_BYTES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bfloat16", "float32"])
def test_wide_heads_and_each_packed_form_compile_for_each_gpu(compiled, capability, dtype):
    backend = GpuBackend(dtype, META)
    backend.generation = capability // 10
    for size, cache, most_rows in [(512, dtype, 256), (512, FP8, 256), (128, FP8, 256)]:
        launch_paged_attention(backend, size, cache, most_rows)
    # Where the device can widen FP8, it does so.
    assert ("e4m3" in compiled[-1].asm["ptx"]) == (capability >= 89)
    weights = [
        make(3584, 3584, group) for make in (int4_weight, fp8_weight) for group in (16, 3584)
    ]
    launch_quantized_layers(backend, weights)
    launch_w8a8_layers(backend)
    # Only the device's conversion from float32 rounds once.
    narrowings = set(re.findall(r"cvt\S*\.e4m3x2\.(\w+)", compiled[-1].asm["ptx"]))
    assert narrowings == ({"f32"} if capability >= 90 else set())


class OneDevice(torch.overrides.TorchFunctionMode):
    """Refuses what CUDA would: an operation on tensors of two devices, other than a copy."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        flat = [x for arg in args for x in (arg if isinstance(arg, list | tuple) else [arg])]
        devices = {x.device for x in flat if isinstance(x, torch.Tensor) and x.ndim}
        by_host_index = function.__name__ == "__getitem__" and args[0].is_meta
        assert len(devices) < 2 or by_host_index, function
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("name", [*tiny_families.FAMILIES, "smolvlm"])
def test_no_family_leaves_a_tensor_on_the_host(monkeypatch, tiny, tmp_path, name):
    launches = []

    def check(kernel, *arguments, **_):
        launches.append(kernel)
        assert all(x.is_meta for x in arguments if isinstance(x, torch.Tensor)), kernel

    monkeypatch.setattr(triton.JITFunction, "run", check)
    folder = tiny_families.smolvlm(tmp_path) if name == "smolvlm" else tiny(name)
    adapters = (
        {} if name == "opt" else {"mine": fine_tunes.plain_adapter(folder, tmp_path / "adapter")}
    )
    engine = MetaEngine(RegisteredModel(Checkpoint(folder)), adapters).start(tokens=32, sequences=1)
    settings = Sampling(
        3, top_k=5, top_logprobs=2, repetition_penalty=2, min_tokens=2, stop_token_ids={1}
    )
    with OneDevice():
        engine.run([Job(settings, 5, [TINY_UNITS[name]] if engine.tower else [], "mine")])
        for pixels in engine._pixels.values():
            assert engine.tower.encode([pixels])[0].is_meta
        engine.executor.copy_blocks(BlockCopy(CopyKind.COPY, (0,), (1,)))
    assert launches
