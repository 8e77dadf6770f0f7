"""Linear layers, norms, gates and the rotary embedding, on every build that this processor runs."""

import threading

import pytest
import torch

from tectum_kernels import Activation, Int8Weight, Routing, cpu


@pytest.mark.parametrize("activation", Activation)
@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 2, 2), (7, 70, 130), (401, 576, 192)])
def test_linear_matches_the_reference(
    backend, reference, assert_close, activation, with_bias, rows, inputs, outputs
):
    x = torch.randn(rows, inputs + 6).to(backend.dtype)[:, 3:-3]
    layer = torch.randn(outputs, inputs) / inputs**0.5, torch.randn(outputs) if with_bias else None
    ours, theirs = backend.pack(*layer, activation), reference.pack(*layer, activation)
    assert_close(backend.linear(x, ours), reference.linear(x, theirs))

    residual = torch.randn(rows, ours.out_features)
    addend = torch.randn(rows, outputs)
    expected = residual + reference.linear(x, theirs, torch.float32, addend)
    backend.add_linear(residual, x, ours, addend)
    torch.testing.assert_close(residual, expected, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("activation", [Activation.NONE, Activation.GATED_SILU])
@pytest.mark.parametrize(("rows", "inputs"), [(1, 2), (7, 200), (201, 576)])
def test_eight_bit_weights_match_the_reference_and_give_a_row_the_same_bits(
    backend, reference, activation, rows, inputs
):
    x, plain, bias = (
        torch.randn(rows, inputs).to(backend.dtype),
        torch.randn(130, inputs) / inputs**0.5,
        torch.randn(130),
    )
    x[0, :64] = 0
    ours, theirs = (
        side.pack(Int8Weight.of(plain), bias, activation) for side in (backend, reference)
    )
    whole = backend.linear(x, ours, torch.float32)
    torch.testing.assert_close(
        whole, reference.linear(x, theirs, torch.float32), rtol=2e-5, atol=2e-5
    )
    exact = reference.linear(x, reference.pack(plain, bias, activation), torch.float32)
    assert (whole - exact).norm() <= 0.02 * exact.norm()
    assert torch.equal(
        whole, torch.cat([backend.linear(row, ours, torch.float32) for row in x.split(1)])
    )


@pytest.mark.parametrize("group_size", [128, 256, 1024])
@pytest.mark.parametrize(("rows", "inputs"), [(2, 70), (13, 1152), (201, 2400)])
def test_longer_groups_of_eight_bits_match_the_reference_and_give_a_row_the_same_bits(
    backend, reference, group_size, rows, inputs
):
    x = torch.randn(rows, inputs).to(backend.dtype)
    weight = Int8Weight.of(torch.randn(70, inputs) / inputs**0.5, group_size)
    ours, theirs = backend.pack(weight), reference.pack(weight)
    whole = backend.linear(x, ours, torch.float32)
    expected = reference.linear(x, theirs, torch.float32)
    torch.testing.assert_close(whole, expected, rtol=2e-5, atol=2e-5)
    assert torch.equal(whole[-1:], backend.linear(x[-1:], ours, torch.float32))


@pytest.mark.parametrize("quantize", [torch.clone, Int8Weight.of], ids=["plain", "int8"])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(200, 1100, 1100), (1200, 4100, 8)])
def test_a_row_has_the_same_bits_however_a_large_layer_is_blocked(
    backend, quantize, rows, inputs, outputs
):
    """The first shape has blocks of several panels, and the second is packed in several slabs."""
    cpu.set_thread_count(1)
    x, addend = torch.randn(rows, inputs).to(backend.dtype), torch.randn(rows, outputs)
    weights = backend.pack(quantize(torch.randn(outputs, inputs)), torch.randn(outputs))
    whole = backend.linear(x, weights, torch.float32, addend)
    for last in (1, 2, 6, 24, 25, 49):
        part = backend.linear(x[-last:], weights, torch.float32, addend[-last:])
        assert torch.equal(part, whole[-last:])


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_rounding_to_eight_bits_does_not_hide_a_broken_input(backend, value):
    x = torch.ones(2, 64, dtype=backend.dtype)
    x[0, 5] = value
    out = backend.linear(x, backend.pack(Int8Weight.of(torch.ones(4, 64))))
    assert out.isnan().tolist() == [[True] * 4, [False] * 4]


@pytest.mark.parametrize("activation", Activation)
def test_activations_hold_at_extreme_inputs(backend, reference, assert_close, activation):
    x = torch.tensor([[value, 1.0] for value in (0, 1e-20, 20, -20, 200, -200, 1e9, -1e9)])
    x, weight = x.to(backend.dtype), torch.eye(2)
    expected = reference.linear(x, reference.pack(weight, None, activation))
    assert_close(backend.linear(x, backend.pack(weight, None, activation)), expected)


@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize("width", [3, 40, 576])
def test_norm_matches_the_reference(backend, reference, assert_close, layer_norm, width):
    x = 5 * torch.randn(70, width) + 3
    arguments = x, torch.randn(width), torch.randn(width) if layer_norm else None, 1e-5
    assert_close(backend.norm(*arguments), reference.norm(*arguments))


@pytest.mark.parametrize("width", [3, 40, 576])
def test_adding_a_norm_matches_the_reference_and_gives_a_row_the_same_bits(
    backend, reference, width
):
    residual, x = (5 * torch.randn(70, 2 * width)).chunk(2, 1)
    gain, expected, alone = torch.randn(width), residual.clone(), residual[40:41].clone()
    backend.add_norm(residual, x, gain, 1e-5, 0.7)
    reference.add_norm(expected, x, gain, 1e-5, 0.7)
    torch.testing.assert_close(residual, expected, rtol=2e-5, atol=2e-5)
    backend.add_norm(alone, x[40:41], gain, 1e-5, 0.7)
    assert torch.equal(alone, residual[40:41])


@pytest.mark.parametrize("width", [3, 43])
def test_copies_and_products_equal_the_references(backend, reference, width):
    wide, factors = torch.randn(70, 2 * width).chunk(2, 1)
    for x in (wide, wide.to(backend.dtype)):
        for features in (None, torch.randint(width, [21]).int()):
            assert torch.equal(backend.copy(x, features), reference.copy(x, features))
    ours, theirs = (side.copy(wide) for side in (backend, reference))
    backend.multiply(ours[:, 1:], factors[:, 1:])
    reference.multiply(theirs[:, 1:], factors[:, 1:])
    assert torch.equal(ours, theirs)


def test_a_replay_repeats_the_small_operations_on_new_inputs(backend, reference, assert_close):
    x, gain, scales = torch.randn(5, 24), torch.randn(24), torch.rand(24)
    features, results = torch.randperm(24).int(), []

    def step(side):
        total = side.zeros(5, 24)
        side.add_norm(total, x, gain, 1e-5, 2)
        picked = side.copy(total, features)
        side.multiply(picked, x)
        routing = side.route(x, 3, renormalize=True)
        side.scale_routing(routing, scales)
        results.append((picked, routing.weights))

    replay = backend.record(lambda: step(backend))
    x.normal_()
    replay()
    step(reference)
    ours, theirs = results  # Had the replay run the step's Python, there would be three.
    assert_close(ours, theirs)


def test_small_operations_refuse_wrong_shapes_and_indices(backend):
    x, ids = torch.zeros(2, 16), torch.tensor([[0], [16]], dtype=torch.int32)
    with pytest.raises(ValueError, match="residual must be shaped like the input"):
        backend.add_norm(x[:1], x, x[0], 1e-5)
    with pytest.raises(ValueError, match="factors must be shaped like the input"):
        backend.multiply(x.to(backend.dtype), x[:, :8])
    with pytest.raises(ValueError, match="feature lies outside"):
        backend.copy(x, ids.flatten())
    with pytest.raises(ValueError, match="an expert has no scale"):
        backend.scale_routing(Routing(ids, torch.ones(2, 1)), x[0])


@pytest.mark.parametrize("head_size", [2, 64, 72, 512])
def test_rotary_and_head_norms_change_only_the_columns_that_they_are_given(
    backend, reference, assert_close, head_size
):
    ours = torch.randn(70, 4 * head_size).to(backend.dtype)
    theirs, angles = ours.clone(), 100 * torch.rand(70, head_size // 2)
    gain = torch.rand(head_size)
    backend.norm_heads(ours[:, 3 * head_size :], gain, 1e-5)
    reference.norm_heads(theirs[:, 3 * head_size :], gain, 1e-5)
    backend.rotary(ours[:, : 3 * head_size], angles.cos(), angles.sin())
    reference.rotary(theirs[:, : 3 * head_size], angles.cos(), angles.sin())
    assert_close(ours, theirs)


@pytest.mark.parametrize(("head_size", "turned"), [(256, 64), (20, 6), (8, 8)])
def test_partial_rotary_turns_only_the_start_of_each_head(
    backend, reference, assert_close, head_size, turned
):
    before, angles = torch.randn(70, 3 * head_size).to(backend.dtype), torch.randn(70, turned // 2)
    ours, theirs = before.clone(), before.clone()
    for side, x in [(backend, ours), (reference, theirs)]:
        side.partial_rotary(x[:, head_size:], angles.cos(), angles.sin(), head_size)
    assert_close(ours, theirs)
    changed = (ours != before).any(0).view(3, head_size)
    assert changed.sum(1).tolist() == changed[:, :turned].sum(1).tolist() == [0, turned, turned]


@pytest.mark.parametrize("head_size", [1, 20, 128])
def test_gates_match_the_reference(backend, reference, assert_close, head_size):
    fused, gain = 3 * torch.randn(70, 3 * 2 * head_size).to(backend.dtype), torch.rand(head_size)
    fused[:4, -1] = torch.tensor([200, -200, 1e9, -1e9])
    row_gate = 3 * torch.randn(70, 2)
    for apply in [
        lambda side, x, gate: side.gated_norm_heads(x, gate, gain, 1e-6),
        lambda side, x, gate: side.sigmoid_gate(x, gate),
        lambda side, x, _: side.sigmoid_gate(x, row_gate[:, 1:]),
    ]:
        ours, theirs = fused.clone(), fused.clone()
        apply(backend, *ours.chunk(3, 1)[1:])
        apply(reference, *theirs.chunk(3, 1)[1:])
        assert_close(ours, theirs)


def test_a_gate_or_a_rotation_of_the_wrong_shape_is_refused(backend):
    x = torch.zeros(2, 16, dtype=backend.dtype)
    for gate in (x[:1], x[:, :8], torch.zeros(1, 1)):
        with pytest.raises(ValueError, match="gate must be shaped like the input"):
            backend.sigmoid_gate(x, gate)
    with pytest.raises(ValueError, match="gate must be shaped like the input"):
        backend.gated_norm_heads(x, x[:, :8], torch.ones(8), 1e-6)
    with pytest.raises(ValueError, match="at most half a head"):
        backend.partial_rotary(x, torch.ones(2, 5), torch.ones(2, 5), 8)


@pytest.mark.parametrize("activation", Activation)
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(backend, activation):
    x, gain, bias = torch.randn(250, 200), torch.randn(200), torch.randn(200)
    weights = backend.pack(torch.randn(150, 200) / 14, torch.randn(150), activation)

    def layer(rows):
        return backend.linear(backend.norm(rows, gain, bias, 1e-5), weights, torch.float32)

    whole = layer(x)
    for threads, size in [(1, 1), (2, 5), (1, 8), (4, 193)]:
        cpu.set_thread_count(threads)
        assert torch.equal(torch.cat([layer(rows) for rows in x.split(size)]), whole)


def test_callers_on_several_threads_get_their_own_results(backend):
    weights = backend.pack(torch.randn(300, 64))
    inputs = [torch.randn(9, 64).to(backend.dtype) for _ in range(4)]
    expected, agreed = [backend.linear(x, weights) for x in inputs], []

    def call(x, result):
        agreed.append(all(torch.equal(backend.linear(x, weights), result) for _ in range(200)))

    threads = [threading.Thread(target=call, args=p) for p in zip(inputs, expected, strict=True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert agreed == [True] * 4


def test_a_wrong_shape_or_dtype_is_an_error_not_a_stray_write(backend):
    weights = backend.pack(torch.randn(8, 16))
    with pytest.raises(ValueError, match="do not match"):
        backend.linear(torch.zeros(2, 18, dtype=backend.dtype), weights)
    with pytest.raises(ValueError, match="wrong dtype"):
        backend.linear(torch.zeros(2, 16, dtype=torch.int32), weights)
    with pytest.raises(ValueError, match="contiguous rows"):
        backend.linear(torch.zeros(16, 2, dtype=backend.dtype).T, weights)
    with pytest.raises(ValueError, match="same rows"):
        backend.add_linear(torch.zeros(1, 8), torch.zeros(2, 16, dtype=backend.dtype), weights)
