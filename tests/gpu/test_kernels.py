"""Each kernel against the reference."""

import itertools

import pytest
import torch
import triton.language as tl

from tectum_kernels import NO_ADAPTER, Activation, KvPages, LoraBatch, PagedBatch, Routing
from tectum_kernels.gpu import attention

HEAD_SIZES = [24, 64, 72, 80, 128]
DECODER_HEAD_SIZES = [*HEAD_SIZES, 256]


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("head_size", HEAD_SIZES)
@pytest.mark.parametrize("masked", [False, True])
def test_varlen_attention(agree, dtype, head_size, masked):
    lengths = [1, 17, 150, 64]
    fused = torch.randn(sum(lengths), 3 * 2 * head_size).to(dtype)
    visible = torch.cat([torch.randint(1, n + 1, [n]) for n in lengths]) if masked else None
    agree(
        lambda side, put: side.varlen_attention(
            *put(fused).chunk(3, 1), lengths, head_size, visible
        )
    )


def paged(agree, dtype, lengths, ranges, sharing, head_size, page_size, *, causal):
    """`lengths` has the keys of each set of each sequence, and `ranges` each sequence's rows."""
    width = -(-max(lengths) // page_size)
    table = torch.randperm(len(lengths) * width).view(len(lengths), width).int()
    keys = [torch.arange(length) for length in lengths]
    slots = torch.cat(
        [t[k // page_size] * page_size + k % page_size for t, k in zip(table, keys, strict=True)]
    ).int()
    fused = torch.randn(len(slots), 2 * 2 * head_size).to(dtype)
    rows = [*map(len, ranges)]
    queries = torch.randn(sum(rows), 2 * sharing * head_size).to(dtype)
    batch = PagedBatch(
        ints([0, *itertools.accumulate(rows)]),
        table,
        ints([*itertools.chain(*ranges)]),
        max(rows),
        ints(lengths) if causal else None,
        decodes=rows.count(1),
    )
    # Our kernel must never read an unwritten slot. flash-attn, which takes causal batches, may.
    unwritten = torch.full(
        [2, 2, table.numel() * page_size * head_size], 0 if causal else torch.nan, dtype=dtype
    )

    def compute(side, put):
        pages = KvPages(*put(unwritten), page_size, head_size)
        side.write_cache(*put(fused).chunk(2, 1), put(slots), pages)
        return side.paged_attention(put(queries), pages, batch.moved(put))

    return agree(compute)


@pytest.mark.parametrize(
    ("head_size", "page_size"), [*zip(DECODER_HEAD_SIZES, [16, 256, 48, 16, 16, 256], strict=True)]
)
def test_prefills_and_decodes_together_on_scattered_pages(agree, dtype, head_size, page_size):
    spans = [(0, 1), (0, 70), (199, 200), (130, 175)]
    ranges = [[(0, row + 1) for row in range(*span)] for span in spans]
    paged(agree, dtype, [end for _, end in spans], ranges, 3, head_size, page_size, causal=True)


@pytest.mark.parametrize(
    ("head_size", "sharing"), [*zip(DECODER_HEAD_SIZES, [1, 3, 2, 20, 7, 8], strict=True)]
)
def test_decodes_with_split_keys_and_grouped_queries(agree, dtype, head_size, sharing):
    paged(agree, dtype, [700], [[(0, 700)]], sharing, head_size, 16, causal=False)
    out = paged(
        agree,
        dtype,
        [3, 130, 1],
        [[(0, 3)], [(0, 130)], [(0, 0)]],
        sharing,
        head_size,
        16,
        causal=False,
    )
    assert not out[2].any()


def test_each_program_finds_its_sequence_among_hundreds(agree, backend, dtype, monkeypatch):
    """A program looks through 256 sequences at a time, or here under the interpreter through 4."""
    count = 600
    if backend.device.type != "cuda":
        count = 9
        monkeypatch.setattr(attention, "_SCAN", tl.constexpr(4))
    spans = [(n % 7, n % 7 + (1 if n % 3 else 5)) for n in range(count)] + [(499, 500)]
    ranges = [[(0, row + 1) for row in range(*span)] for span in spans]
    paged(agree, dtype, [end for _, end in spans], ranges, 2, 24, 16, causal=False)


@pytest.mark.parametrize("head_size", [80, 128])
@pytest.mark.parametrize("rows", [1, 5])
def test_cross_attention_with_a_range_of_keys_for_each_row_and_set(agree, dtype, head_size, rows):
    first = [(0, 21, 70, 279), (0, 21, 0, 0), (3, 9, 127, 129), (20, 20, 200, 279), (0, 1, 0, 1)]
    out = paged(
        agree,
        dtype,
        [21, 279, 5, 5],
        [first[:rows], [(0, 0, 0, 0)]],
        4,
        head_size,
        16,
        causal=False,
    )
    assert not out[-1].any()


def test_a_slot_of_minus_one_is_not_written(backend):
    cache = torch.zeros(2, 2, 3, 16 * 24, dtype=backend.dtype, device=backend.device)
    rows = cache.new_ones(2, 2 * 24)
    backend.write_cache(
        rows, rows, ints([-1, 3]).to(backend.device), KvPages(*cache[:, :, 1], 16, 24)
    )
    assert cache.count_nonzero() == cache[:, :, 1, 3 * 24 : 4 * 24].count_nonzero() == 2 * 2 * 24


@pytest.mark.parametrize("activation", Activation)
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(3, 70, 2100), (1, 1100, 22)])
def test_linear(agree, dtype, activation, rows, inputs, outputs):
    x, weight = torch.randn(rows, inputs).to(dtype), torch.randn(outputs, inputs) / inputs**0.5
    bias, addend = torch.randn(outputs).to(dtype), torch.randn(rows, outputs)

    def compute(side, put):
        weights = side.pack(weight / 2, bias / 2, activation)
        residual = side.linear(put(x), weights, torch.float32)
        side.add_linear(residual, put(x), weights, put(addend / 2))
        return torch.cat([residual, side.linear(put(x), weights)])

    agree(compute)


def test_a_bare_product_is_added_to_the_residual(agree, dtype):
    x, weight, residual = torch.randn(5, 64).to(dtype), torch.randn(40, 64) / 8, torch.randn(5, 40)

    def compute(side, put):
        side.add_linear(total := put(residual), put(x), side.pack(weight))
        return total

    agree(compute)


@pytest.mark.parametrize("rows", [1, 5])
def test_logits_are_not_rounded_to_16_bits(backend, dtype, rows):
    x, weight = torch.randn(rows, 64).to(dtype), torch.randn(96, 64).to(dtype)
    logits = backend.linear(x.to(backend.device), backend.pack(weight), torch.float32)
    torch.testing.assert_close(logits.cpu(), x.float() @ weight.float().T, rtol=0, atol=1e-4)


@pytest.mark.parametrize("rows", [1, 37, 520])
def test_each_row_gets_its_own_adapter_or_exactly_nothing(agree, dtype, rows):
    x, ids = torch.randn(rows, 300).to(dtype), torch.randint(NO_ADAPTER, 4, [rows]).int()
    ids[0], ids[40:] = 2, NO_ADAPTER
    factors = [
        rank and (torch.randn(rank, 300) / 17, torch.randn(270, rank) / 6)
        for rank in (2, None, 40, 16)
    ]
    batch = LoraBatch(
        ids, [(n, (ids == n).nonzero()[:, 0]) for n in ids[ids >= 0].unique().tolist()]
    )
    out = agree(lambda side, put: side.pack_loras(factors)(put(x), batch.moved(put)))
    assert not out[(ids == NO_ADAPTER) | (ids == 1)].any()


def test_rotary_angles_are_exact_far_into_a_context(backend):
    positions = torch.randint(262144, (3, 5), dtype=torch.int32)
    frequencies, axes = 1e6 ** -torch.linspace(0, 1, 48), torch.arange(48, dtype=torch.int32) % 3
    on_device = (x.to(backend.device) for x in (positions, frequencies, axes))
    cos, sin = backend.rotary_cos_sin(*on_device, 1.25)
    angles = (positions[axes].T * frequencies).double()
    exact = 1.25 * torch.stack([angles.cos(), angles.sin()])
    torch.testing.assert_close(torch.stack([cos, sin]).cpu().double(), exact, rtol=0, atol=1e-6)


def test_a_call_that_is_left_out_of_a_capture_is_made_afresh_in_each_replay(backend):
    x, factors = torch.ones(4, device=backend.device), [2, 3, 5]

    def step():
        kept = x + 1  # It must outlive the end of its piece.
        backend.outside_recording(lambda: x.mul_(factors.pop(0)))
        x.add_(kept)

    replay = backend.record(step)
    replay()
    replay()
    assert x.tolist() == [17 * 5 + 18] * 4


def test_steps_can_be_captured_after_all_earlier_ones_are_dropped(backend):
    x = torch.zeros(1, device=backend.device)
    for _ in range(2):
        backend.record(lambda: x.copy_(x + 1))()
    assert x.item() == 4


@pytest.mark.parametrize(("width", "centred"), [(40, True), (3584, False)])
def test_norm(agree, width, centred):
    x, (weight, bias) = 5 * torch.randn(7, width) + 3, torch.randn(2, width)
    agree(lambda side, put: side.norm(put(x), put(weight), put(bias) if centred else None, 1e-5))


@pytest.mark.parametrize(("width", "scale"), [(40, 1), (5376, 0.3)])
def test_add_norm_changes_only_its_columns(agree, width, scale):
    (residual, x), weight = 5 * torch.randn(2, 3, width + 3), torch.randn(width)

    def compute(side, put):
        total = put(residual)
        side.add_norm(total[:, 3:], put(x)[:, :width], put(weight), 0.5, scale)
        return total

    agree(compute)


def test_a_captured_step_clears_copies_and_scales_anew_in_each_replay(agree, dtype):
    steps, scales = torch.randn(3, 4, 24), torch.randn(5)
    features, expert_ids = torch.randperm(24)[:8].int(), torch.randint(5, (4, 8)).int()

    def compute(side, put):
        x, results = put(steps[0]), put(torch.zeros(2, 4, 8))
        picks, ids, own_scales = put(features), put(expert_ids), put(scales)

        def step():
            total = side.zeros(4, 8)
            picked, whole = side.copy(x, picks), side.copy(x[:, 8:])
            assert picked.dtype is whole.dtype is dtype
            side.multiply(whole[:, 8:], x[:, :8])
            total += picked
            side.scale_routing(Routing(ids, total), own_scales)
            results.add_(torch.stack([total, whole[:, 8:].float()]))

        replay = side.record(step)
        for inputs in steps[1:]:
            x.copy_(inputs)
            replay()
        return torch.cat([results.flatten(), x.flatten()])

    agree(compute)


@pytest.mark.parametrize("head_size", HEAD_SIZES)
def test_head_norms_and_rotary_change_only_their_columns(agree, dtype, head_size):
    x, weight = torch.randn(4, 5 * head_size).to(dtype), torch.rand(head_size)
    angles = 100 * torch.rand(4, head_size // 2)

    def compute(side, put):
        heads = (fused := put(x))[:, head_size:-head_size]
        side.norm_heads(heads, put(weight), 1e-5)
        side.rotary(heads, put(angles.cos()), put(angles.sin()))
        return fused

    agree(compute)


@pytest.mark.parametrize(("head_size", "turned"), [(256, 64), (40, 12)])
def test_partial_rotary_turns_only_the_front_of_each_head(agree, dtype, head_size, turned):
    x, angles = torch.randn(4, 5 * head_size).to(dtype), 100 * torch.rand(4, turned // 2)

    def compute(side, put):
        heads = (fused := put(x))[:, head_size:-head_size]
        side.partial_rotary(heads, put(angles.cos()), put(angles.sin()), head_size)
        return fused

    agree(compute)


@pytest.mark.parametrize(("heads", "head_size"), [(32, 128), (11, 24)])
def test_gates_change_only_their_columns(agree, dtype, heads, head_size):
    x, weight = 3 * torch.randn(3, 5 * heads * head_size).to(dtype), torch.rand(head_size)
    row_gates = torch.randn(3, 7)

    def compute(side, put):
        normed, gate, gated, scaled, _ = (fused := put(x)).chunk(5, 1)
        side.gated_norm_heads(normed, gate, put(weight), 1e-5)
        side.sigmoid_gate(gated, gate)
        side.sigmoid_gate(scaled, put(row_gates)[:, 6:])
        return fused

    agree(compute)
