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
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right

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
        mask = causal_lower_right(end - start, count) if given["causal"] else None
        heads = (x.float().transpose(0, 1)[None] for x in (queries[start:end], *own))
        out.append(
            torch.nn.functional.scaled_dot_product_attention(*heads, mask, enable_gqa=True)[
                0
            ].transpose(0, 1)
        )
    result = torch.cat(out).half()
    return (result, None) if version is Flash4 else result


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


@pytest.mark.parametrize(("page_size", "head_size"), [(16, 64), (256, 64), (256, 256)])
def test_a_chunk_of_a_prefill_beside_a_decode(backend, page_size, head_size):
    width = -(-300 // page_size)
    pages = KvPages(
        *torch.randn(2, 2, 2 * width * page_size * head_size).half(), page_size, head_size
    )
    ranges = [(0, 300), *((0, row + 1) for row in range(250, 270))]
    parts = [0, 1, 21], torch.randperm(2 * width).view(2, -1).tolist(), ranges, [300, 270]
    *tensors, counts = (torch.tensor(part, dtype=torch.int32) for part in parts)
    arguments = torch.randn(21, 6 * head_size).half(), pages, PagedBatch(*tensors, 20, counts)
    ours = backend.paged_attention(*arguments)
    declining = {(16, 64): Flash2.name, (256, 256): Flash4.name}.get((page_size, head_size))
    if declining and declining in backend.name:
        assert ours == "ours"
    else:
        torch.testing.assert_close(
            ours, REFERENCE.paged_attention(*arguments), atol=1e-3, rtol=1e-3
        )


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
