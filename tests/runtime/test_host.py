import os

import pytest

from tectum.runtime.host import usable_cores, usable_memory


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))

    def write(files):
        for name, text in ({"self": "0::/pod/container\n"} | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path, tmp_path / "self"

    return write


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "6400000 100000"}, 8),
        ({"pod/cpu.max": "250000 100000", "pod/container/cpu.max": "max 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_cores_come_from_the_quota_and_the_affinity_mask(cgroups, files, cores):
    assert usable_cores(*cgroups(files)) == cores


def test_memory_comes_from_the_tightest_cgroup(cgroups):
    files = {"memory.max": "max", "pod/memory.max": "4096", "pod/container/memory.max": "8192"}
    assert usable_memory(*cgroups(files)) == 4096
