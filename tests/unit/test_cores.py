"""How many cores and threads a PE counts on."""

import os

import pytest

from pyshmem._system import cores


@pytest.fixture(autouse=True)
def sixteen_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setattr(cores, "CPU_QUOTA", tmp_path / "cpu.max")


@pytest.mark.parametrize(("quota", "count"), [(None, 16), ("max 100000", 16), ("250000 100000", 3)])
def test_usable_cores(quota, count):
    if quota:
        cores.CPU_QUOTA.write_text(quota)
    assert cores.usable_cores() == count


@pytest.mark.parametrize(("setting", "count"), [("", 16), ("0", 16), (" 4 ", 4), ("3,2", 3), ("64", 16)])
def test_compute_threads(setting, count, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert cores.compute_threads.__wrapped__() == count
