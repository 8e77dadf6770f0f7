"""Our calls to flash-attn, bound to the signatures in its published source.

Its kernels need a GPU, so plain torch stands in for what its documentation says that they do.
"""

import ast
import itertools
import os
import subprocess
import sys
import tarfile
import zipfile
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tectum_kernels import KvPages, PagedBatch
from tectum_kernels.gpu import GpuBackend, attention
from tectum_kernels.gpu.flash import Flash2, Flash3, Flash4, installed_flash
from tectum_kernels.reference import ReferenceBackend

REFERENCE, CPU = ReferenceBackend(torch.float16), torch.device("cpu")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flash")
    packages = ["flash-attn==2.8.3.post2", "flash-attn-4==4.0.0b43"]  # The first also holds 3.
    subprocess.run(
        [
            sys.executable,
            "-m",
            "pip",
            "download",
            "-q",
            "--no-deps",
            "--no-build-isolation",
            *packages,
        ],
        cwd=folder,
        env=os.environ | {"FLASH_ATTENTION_SKIP_CUDA_BUILD": "TRUE"},
        check=True,
    )
    with (
        tarfile.open(*folder.glob("*.tar.gz")) as sdist,
        zipfile.ZipFile(*folder.glob("*.whl")) as wheel,
    ):
        root = "flash_attn-2.8.3.post2"
        return {
            Flash2: sdist.extractfile(f"{root}/{path_of(Flash2)}").read(),
            Flash3: sdist.extractfile(f"{root}/hopper/{path_of(Flash3)}").read(),
            Flash4: wheel.read(path_of(Flash4)),
        }


def path_of(version):
    return version.module_name.replace(".", "/") + ".py"


def stand_in(version, source):
    """A module with the real functions' parameters, and our bodies."""
    names = {"attend": lambda given: attend(version, given)}
    for node in ast.parse(source).body:
        if getattr(node, "name", "") in ("flash_attn_varlen_func", "flash_attn_with_kvcache"):
            exec(
                f"from __future__ import annotations\n"
                f"def {node.name}({ast.unparse(node.args)}): return attend(locals())",
                names,
            )
    return version(SimpleNamespace(**names))


def attend(version, given):
    queries, starts = given["q"], given["cu_seqlens_q"]
    keys, values = (given.get(f"{x}_cache", given[x]) for x in "kv")
    table = given.get("block_table", given.get("page_table"))
    counts = next(
        (given[n] for n in ("seqused_k", "cache_seqlens") if given.get(n) is not None), None
    )
    if counts is None:
        assert version is not Flash4 or table is None
        counts = given["cu_seqlens_k"].diff()
        assert given["max_seqlen_k"] >= counts.max()
    assert starts.dtype == counts.dtype == torch.int32
    assert given["max_seqlen_q"] == starts.diff().max()
    assert queries.stride(-1) == keys.stride(-1) == 1
    out = []
    for index, (start, end) in enumerate(itertools.pairwise(starts.tolist())):
        count = int(counts[index])
        own = (
            x[start:end] if table is None else x[table[index]].flatten(0, 1)[:count]
            for x in (keys, values)
        )
        mask = visible_keys(version, given, end - start, count)
        heads = (x.float().transpose(0, 1)[None] for x in (queries[start:end], *own))
        out.append(
            torch.nn.functional.scaled_dot_product_attention(*heads, mask, enable_gqa=True)[
                0
            ].transpose(0, 1)
        )
    result = torch.cat(out).half()
    return (result, None) if version is Flash4 else result


def visible_keys(version, given, rows, keys):
    """Row i is level with key i + keys - rows, and both ends of a window are inclusive."""
    unbounded = None if version is Flash4 else -1
    left, right = given["window_size"]
    right = 0 if given["causal"] else right
    mask = torch.ones(rows, keys, dtype=torch.bool)
    if left != unbounded:
        mask = mask.triu(keys - rows - left)
    if right != unbounded:
        mask = mask.tril(keys - rows + right)
    return mask


@pytest.fixture(params=[Flash2, Flash3, Flash4], ids=lambda version: version.name)
def backend(request, sources, monkeypatch):
    monkeypatch.setattr(attention, "attend", lambda *_: "ours")
    return GpuBackend(torch.float16, CPU, stand_in(request.param, sources[request.param]))


def test_varlen_attention(backend):
    arguments = *torch.randn(30, 3 * 2 * 72).half().chunk(3, 1), [1, 20, 9], 72
    torch.testing.assert_close(
        backend.varlen_attention(*arguments),
        REFERENCE.varlen_attention(*arguments),
        atol=1e-3,
        rtol=1e-3,
    )
    assert backend.varlen_attention(*arguments, torch.ones(30)) == "ours"


def prefill_beside_a_decode(page_size=256, head_size=64, window=0):
    """The pages that a window has passed hold NaN."""
    width = -(-600 // page_size)
    cache = torch.randn(2, 2, 2 * width, page_size * head_size).half()
    ends = [600, *range(281, 301)]
    ranges = [(max(0, end - window) if window else 0, end) for end in ends]
    parts = [0, 1, 21], torch.randperm(2 * width).view(2, -1).tolist(), ranges, [600, 300]
    *tensors, counts = (torch.tensor(part, dtype=torch.int32) for part in parts)
    batch = PagedBatch(*tensors, 20, counts, window)
    for table, (start, _) in zip(batch.page_table, ranges[:2], strict=True):
        cache[:, :, table[: start // page_size]] = torch.nan
    pages = KvPages(*cache.flatten(2), page_size, head_size)
    return torch.randn(21, 6 * head_size).half(), pages, batch


@pytest.mark.parametrize("window", [0, 1, 20, 290])
@pytest.mark.parametrize(("page_size", "head_size"), [(16, 64), (256, 64), (256, 72), (256, 256)])
def test_a_chunk_of_a_prefill_beside_a_decode(backend, page_size, head_size, window):
    arguments = prefill_beside_a_decode(page_size, head_size, window)
    ours = backend.paged_attention(*arguments)
    declining = Flash2.name if page_size == 16 else Flash4.name if head_size != 64 else None
    if declining and declining in backend.name:
        assert ours == "ours"
    else:
        torch.testing.assert_close(
            ours, REFERENCE.paged_attention(*arguments), atol=1e-3, rtol=1e-3
        )


def test_an_fp8_cache_and_the_widest_heads_stay_with_our_kernel(backend):
    queries, pages, batch = prefill_beside_a_decode()
    keys, values = (x.to(torch.float8_e4m3fn) for x in (pages.keys, pages.values))
    fp8_pages = replace(pages, keys=keys, values=values)
    assert backend.paged_attention(queries, fp8_pages, batch) == "ours"
    assert backend.paged_attention(*prefill_beside_a_decode(head_size=512)) == "ours"


def with_range(batch, row, start, end):
    ranges = batch.key_ranges.clone()
    ranges[row, 0], ranges[row, 1] = start, end
    return replace(batch, key_ranges=ranges)


DISAGREEMENTS = {
    "a row sees past itself": lambda batch: with_range(batch, 5, 265, 290),
    "a range starts late": lambda batch: with_range(batch, 5, 270, 285),
    "no window is named": lambda batch: replace(batch, window=0),
    "another window": lambda batch: replace(batch, window=21),
    "other counts": lambda batch: replace(batch, key_counts=batch.key_counts - 1),
    "other sequences": lambda batch: replace(
        batch, row_starts=batch.row_starts.new_tensor([0, 2, 21])
    ),
    "two sets of keys": lambda batch: replace(batch, key_ranges=batch.key_ranges.repeat(1, 2)),
}


@pytest.mark.parametrize("change", DISAGREEMENTS.values(), ids=DISAGREEMENTS)
def test_ranges_that_disagree_with_the_counts_stay_with_our_kernel(backend, change):
    queries, pages, batch = prefill_beside_a_decode(window=20)
    assert backend.paged_attention(queries, pages, change(batch)) == "ours"


def to_device(tensor):
    """A meta tensor cannot be read, so whatever waited for this device would fail."""
    return tensor.to("meta")


@pytest.mark.parametrize("change", DISAGREEMENTS.values(), ids=DISAGREEMENTS)
def test_on_a_device_a_batch_is_causal_only_as_the_host_saw_it(change):
    *_, batch = prefill_beside_a_decode(window=20)
    moved = batch.moved(to_device)
    assert moved.is_causal()
    assert replace(moved, page_table=moved.page_table.clone()).moved(to_device).is_causal()
    assert not change(batch).moved(to_device).is_causal()
    assert not change(moved).is_causal()
    assert not change(moved).moved(to_device).is_causal()


def test_a_batch_that_was_made_on_a_device_is_not_causal():
    *_, batch = prefill_beside_a_decode()
    tensors = map(to_device, (batch.row_starts, batch.page_table, batch.key_ranges))
    assert not PagedBatch(*tensors, 20, to_device(batch.key_counts)).is_causal()


def test_the_best_version_that_loads_is_chosen(monkeypatch, tmp_path, caplog):
    (tmp_path / path_of(Flash3)).write_text("raise ImportError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, Flash2.module_name, object())
    assert isinstance(installed_flash(9), Flash2)
    assert caplog.messages == ["flash-attn 3 is installed but cannot be used: undefined symbol"]
    monkeypatch.setitem(sys.modules, Flash4.module_name, object())
    assert [type(installed_flash(generation)) for generation in (8, 9, 10)] == [
        Flash2,
        Flash4,
        Flash4,
    ]
