"""The kernels' variants depend on the model, and on the batch only by its rows' power of two."""

from dataclasses import replace

import pytest
import torch
import triton

from tectum_kernels import Activation, DeltaRuleWeights, StateBatch, StatePages
from tectum_kernels.gpu import GpuBackend, fp8_gemm, states
from tests.without_gpu.specializations import cold_launches, recorded_launches
from tests.without_gpu.test_compiled import META, fp8_weight, int4_weight, meta

WARM_ROWS = [2**power for power in range(14)]
OTHER_ROWS = [3, 15, 17, 33, 48, 65, 100, 129, 255, 257, 513, 1025, 5000, 6554, 8191]


@triton.jit
def _nothing(pointer, count):
    pass


@pytest.fixture
def backend():
    return GpuBackend(torch.bfloat16, META)


def cold_rows(launch):
    with recorded_launches() as warm_up:
        for rows in WARM_ROWS:
            launch(rows)
    with recorded_launches() as workload:
        for rows in OTHER_ROWS:
            launch(rows)
    assert workload
    return cold_launches(warm_up, workload)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_recorder_tells_apart_what_triton_does(device):
    x = torch.empty(8, device=device)
    with recorded_launches() as warm_up:
        _nothing[1,](x, 5)
    with recorded_launches() as workload:
        for arguments in [(x[4:], 7), (x[1:], 5), (x, 1), (x, 32), (x, 2**31 + 1)]:
            _nothing[1,](*arguments)
    assert cold_launches(warm_up, workload[:1]) == []
    assert len(cold_launches(warm_up, workload)) == 4


def test_experts_at_any_row_count(backend):
    """With ten experts for each row, the second part of a long prefill is not aligned."""

    def stack(weight, activation=Activation.NONE):
        one = backend.pack_experts([weight], 1, activation)
        return replace(one, weight=meta(512, *one.weight.shape[1:], dtype=one.weight.dtype))

    gate_up = stack(fp8_weight(1024, 2048, 128), Activation.GATED_SILU)
    down = stack(int4_weight(2048, 512, 128))

    def launch(rows):
        routing = backend.route(meta(rows, 512, dtype=torch.float32), 10, renormalize=True)
        x = meta(rows, 2048, dtype=backend.dtype)
        inner = backend.grouped_linear(x, gate_up, routing.expert_ids)
        backend.add_grouped_linear(x.float(), inner, down, routing)

    assert cold_rows(launch) == []


def test_recurrent_layers_on_any_pool_and_any_slices_of_an_upload(backend):
    def floats(*shape):
        return meta(*shape, dtype=torch.float32)

    def launch(blocks, sequences, most_rows, skipped):
        state = StatePages(floats(40, blocks, 2048), 8192 * skipped)
        upload = meta(1000, dtype=torch.int32)[skipped:]
        tables = upload[: sequences * (16 + skipped)].view(sequences, -1)
        batch = StateBatch(upload[: sequences + 1], tables, tables, most_rows)
        fused = meta(sequences * most_rows, 8256, dtype=backend.dtype)
        mixed, a, b = fused.split([8192, 32, 32], 1)
        mixed = backend.causal_conv1d(mixed, floats(4, 8192), state, batch)
        weights = DeltaRuleWeights(floats(32), floats(32), 128)
        backend.gated_delta_rule(*mixed.split([2048, 2048, 4096], 1), a, b, weights, state, batch)
        states.scatter_states(states.gather_states(state, tables, 32, 128, 128), state, tables)

    with recorded_launches() as warm_up:
        launch(2, 1, 1, 0)
        launch(2, 1, 16, 0)
    with recorded_launches() as workload:
        launch(2**21, 3, 1, 1)
        launch(2**21, 16, 7, 3)
    assert workload
    assert cold_launches(warm_up, workload) == []


def w8a8_weight(*shape):
    return replace(fp8_weight(*shape), fp8_activations=True)


@pytest.mark.parametrize("outputs", [512, 3584, 37888])
@pytest.mark.parametrize("make", [int4_weight, fp8_weight, w8a8_weight])
def test_quantized_products_at_any_row_count(backend, monkeypatch, make, outputs):
    monkeypatch.setattr(fp8_gemm, "has_product", lambda *_: True)
    weights = backend.pack(make(outputs, 3584, 128))
    x = meta(max(WARM_ROWS), 3584, dtype=backend.dtype)
    assert cold_rows(lambda rows: backend.linear(x[:rows], weights)) == []


@pytest.mark.parametrize(("outputs", "is_split"), [(3584, True), (152064, False)])
def test_only_a_layer_with_few_tiles_is_split(backend, outputs, is_split):
    weights = backend.pack(int4_weight(outputs, 3584, 128))
    with recorded_launches() as launches:
        backend.linear(meta(1, 3584, dtype=backend.dtype), weights)
    assert ("_add_splits" in [launch.kernel for launch in launches]) == is_split
