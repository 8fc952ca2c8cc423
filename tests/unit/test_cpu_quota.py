"""A service uses no more cores than its container's quota."""

import os

import pytest

from afmesh.runtime.hardware import cores_for_loops, usable_cores


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ({}, 8),
    ],
)
def test_cores_stay_within_the_quota(files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_cores(tmp_path) == cores


@pytest.mark.parametrize(
    ("allowed", "loops", "shared"),
    [(range(16), 8, []), (range(16), 9, [*range(8, 16)]), (range(4), 2, []), ([7, 3], 2, [7]), ([0], 1, [])],
)
def test_loops_share_cores_once_they_would_take_more_than_half(monkeypatch, allowed, loops, shared):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(allowed))
    assert cores_for_loops(loops) == shared
