"""The short convolution and the gated delta rule. A state's layout is the back end's own, so a
state is judged only by the rows that later read it."""

import pytest
import torch

from tectum_kernels import NO_STATE, StatePages, cpu
from tests.kernels.layers import OFFSET, Convolution, DeltaRule, NanStates


def fused_rows(dtype, rows, layer):
    """Columns of a wider projection."""
    return torch.randn(rows, layer.inputs + 6).to(dtype)[:, 3:-3]


@pytest.fixture(params=[Convolution, DeltaRule])
def layer(request, backend):
    return request.param()


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        (Convolution, (4, 530)),
        (Convolution, (2, 3)),
        (Convolution, (8, 64)),
        (DeltaRule, (2, 4, 12, 20)),
        (DeltaRule, (3, 3, 4, 2)),
        (DeltaRule, (1, 2, 128, 128)),
        (DeltaRule, (1, 1, 256, 16)),
    ],
)
def test_new_and_continued_sequences_match_the_reference(
    backend, reference, assert_close, kind, shape
):
    layer = kind(*shape)
    steps = [
        [(1, NO_STATE, 0), (37, NO_STATE, 1), (2, NO_STATE, 2)],
        [(5, 2, 3), (1, 1, 4), (3, NO_STATE, 5), (1, 0, 6), (2, 1, 7)],  # Two fork from state 1.
        [(4, source, NO_STATE) for source in range(8)],
    ]
    sides = {side: NanStates(layer, 8) for side in (backend, reference)}
    for step in steps:
        x = fused_rows(backend.dtype, sum(rows for rows, _, _ in step), layer)
        assert_close(*(layer(side, x, s.pages, s.batch(*step)) for side, s in sides.items()))


@pytest.mark.parametrize(("chunk", "page_size", "threads"), [(1, 16, 1), (2, 2048, 2), (33, 48, 4)])
def test_a_row_has_the_same_bits_prefilled_or_decoded(backend, layer, chunk, page_size, threads):
    x, states = fused_rows(backend.dtype, 70, layer), NanStates(layer, 1)
    whole = layer(backend, x, states.pages, states.batch((70, NO_STATE, 0)))

    cpu.set_thread_count(threads)
    states, source = NanStates(layer, 3, page_size), NO_STATE
    for step, (rows, expected) in enumerate(zip(x.split(chunk), whole.split(chunk), strict=True)):
        batch = states.batch((3, NO_STATE, 2), (len(rows), source, step % 2))
        out = layer(backend, torch.cat([x[-3:], rows]), states.pages, batch)
        assert torch.equal(out[3:], expected)
        source = step % 2


@pytest.mark.parametrize("floats_off", [0, 1])
def test_a_tile_that_fills_a_page_has_the_bits_of_one_that_is_split(backend, floats_off):
    """Such a tile is read and written where it lies, unless the memory is not aligned."""
    layer = DeltaRule(1, 2, 16, 32)
    x, results = fused_rows(backend.dtype, 6, layer), []
    for page_size, offset in [(256, 0), (16, OFFSET)]:
        states = NanStates(layer, 3, page_size)
        memory = states.pages.memory
        shifted = torch.full([floats_off + memory.numel()], torch.nan)[floats_off:]
        pages = StatePages(shifted.view(memory.shape), offset)
        steps = [(1, NO_STATE, 0), (1, 0, 1), (0, 1, 2), (3, 2, 0), (1, 0, NO_STATE)]
        chunks = zip(x.split([rows for rows, _, _ in steps]), steps, strict=True)
        results.append(torch.cat([layer(backend, c, pages, states.batch(s)) for c, s in chunks]))
    assert torch.equal(*results)


def test_a_step_writes_only_its_own_part_of_its_targets(backend, layer):
    x, states = fused_rows(backend.dtype, 9, layer), NanStates(layer, 3)
    layer(backend, x, states.pages, states.batch((9, NO_STATE, 0)))
    source = states.bits(0)
    layer(backend, x, states.pages, states.batch((5, 0, 1), (4, 0, NO_STATE)))
    assert torch.equal(states.bits(0), source)
    is_written = ~states.pages.memory[:, states.tables[1]].transpose(0, 1).flatten().isnan()
    assert is_written.nonzero().flatten().tolist() == [*range(OFFSET, OFFSET + layer.floats)]
    assert states.pages.memory[:, states.tables[2]].isnan().all()


def test_a_sequence_of_nan_spoils_no_other(backend, layer):
    x, states = fused_rows(backend.dtype, 9, layer), NanStates(layer, 3)
    batch = states.batch(*[(3, NO_STATE, target) for target in range(3)])
    expected = layer(backend, x, states.pages, batch)
    x[3:6] = torch.nan
    out = layer(backend, x, states.pages, batch)
    assert out[3:6].isnan().all()
    assert torch.equal(out[:3], expected[:3])
    assert torch.equal(out[6:], expected[6:])


def test_the_delta_rule_holds_at_extreme_gates_and_with_keys_of_zero(
    backend, reference, assert_close
):
    layer, extremes = DeltaRule(), torch.tensor([-1e9, -200, -20, 0, 20, 200, 1e9])
    x = fused_rows(backend.dtype, 49, layer)
    queries, keys, _, a, b = x.split(layer.widths, 1)
    a[:], b[:] = torch.cartesian_prod(extremes, extremes).split(1, dim=1)
    queries[5], keys[9] = 0, 0
    states = NanStates(layer, 1)
    batch = states.batch((49, NO_STATE, 0))
    assert_close(*(layer(side, x, states.pages, batch) for side in (backend, reference)))


def test_a_decaying_state_never_holds_the_subnormal_floats_that_are_slow(backend):
    layer = DeltaRule(1, 64, 4, 16)
    x, states = fused_rows(backend.dtype, 60, layer), NanStates(layer, 1)
    x.split(layer.widths, 1)[1][1:] = 0  # With keys of zero, the first row's trace only decays.
    layer(backend, x, states.pages, states.batch((60, NO_STATE, 0)))
    sizes, smallest_normal = states.pages.memory.abs(), torch.finfo(torch.float32).tiny
    assert (sizes == 0).any()
    assert sizes[sizes > 0].min() >= smallest_normal
    assert torch.tensor(smallest_normal) / 2 > 0  # The caller's own arithmetic is as it was.


def test_a_replay_follows_its_tables_and_checks_them_again(backend, layer):
    x, states = fused_rows(backend.dtype, 2, layer), NanStates(layer, 2)
    expected = layer(backend, x, states.pages, states.batch((2, NO_STATE, NO_STATE)))
    row, batch, outs = x[:1].clone(), states.batch((1, NO_STATE, 0)), []
    replay = backend.record(lambda: outs.append(layer(backend, row, states.pages, batch)))
    row[0], batch.sources[0], batch.targets[0] = x[1], states.tables[0], states.tables[1]
    replay()
    (out,) = outs  # There would be two if the replay had run the Python again.
    assert torch.equal(out, expected[1:])
    batch.targets[0, -1] = states.pages.memory.shape[1]
    with pytest.raises(ValueError, match="block lies outside"):
        replay()


def test_states_outside_the_cache_are_refused(backend, layer):
    x, states = fused_rows(backend.dtype, 2, layer), NanStates(layer, 2)
    batch = states.batch((2, 0, 1))
    with pytest.raises(ValueError, match="longer than its table"):
        layer(backend, x, StatePages(states.pages.memory, OFFSET + 240), batch)
    with pytest.raises(ValueError, match="cover the rows"):
        layer(backend, x[:1], states.pages, batch)
    with pytest.raises(ValueError, match="must ascend"):
        layer(backend, x, states.pages, states.batch((3, 0, 1), (-1, 0, NO_STATE)))
    batch.sources[0, 1] = NO_STATE
    with pytest.raises(ValueError, match="block lies outside"):
        layer(backend, x, states.pages, batch)


@pytest.mark.parametrize(
    ("kind", "shape", "rule"),
    [
        (Convolution, (9, 16), "width must be from 2 to 8"),
        (DeltaRule, (1, 1, 260, 16), "multiple of 4 and at most 256"),
        (DeltaRule, (1, 1, 6, 16), "multiple of 4 and at most 256"),
        (DeltaRule, (2, 3, 8, 16), "multiple of the key heads"),
    ],
)
def test_a_shape_that_the_kernels_cannot_run_is_refused(backend, kind, shape, rule):
    layer = kind(*shape)
    states = NanStates(layer, 1)
    batch = states.batch((1, NO_STATE, 0))
    with pytest.raises(ValueError, match=rule):
        layer(backend, fused_rows(backend.dtype, 1, layer), states.pages, batch)
