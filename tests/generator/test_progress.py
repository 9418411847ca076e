import os
import threading
import time
from types import SimpleNamespace

import pytest

from cutlass_conv.generator import progress

GIB = 2**30


def specs(*seconds):
    return [SimpleNamespace(build_seconds=each, build_bytes=GIB) for each in seconds]


def test_builds_run_slowest_first_and_return_in_order(capsys, monkeypatch):
    def work(spec):
        progress.announce("k", spec.build_seconds)
        return spec.build_seconds

    monkeypatch.delenv("CUTLASS_CONV_QUIET", raising=False)
    assert progress.in_parallel(work, specs(2, 60, 6), jobs=1) == [2, 60, 6]
    assert progress.in_parallel(work, specs(3)) == [3]
    assert progress.in_parallel(work, []) == []
    out, err = capsys.readouterr()
    assert out == ""
    assert err.splitlines() == [
        f"cutlass_conv: {place}building k (about {seconds} s, once)"
        for place, seconds in [("[1/3] ", 60), ("[2/3] ", 6), ("[3/3] ", 2), ("", 3)]
    ]


def test_announcements_can_be_silenced(capsys, monkeypatch):
    monkeypatch.setenv("CUTLASS_CONV_QUIET", "1")
    progress.announce("k", 2)
    assert capsys.readouterr() == ("", "")


def test_builds_run_side_by_side():
    all_inside = threading.Barrier(3)
    places = progress.in_parallel(lambda _: all_inside.wait(60), specs(1, 1, 1), jobs=3)
    assert sorted(places) == [0, 1, 2]


def test_the_first_failure_cancels_what_has_not_started():
    started = []

    def work(spec):
        started.append(spec.build_seconds)
        if spec.build_seconds == 50:
            raise ValueError("no good")
        time.sleep(0.02)

    with pytest.raises(ValueError, match="no good"):
        progress.in_parallel(work, specs(*range(1, 51)), jobs=1)
    assert started[0] == 50
    assert 1 not in started


@pytest.mark.parametrize(("free", "jobs"), [(100 * GIB, 8), (7 * GIB, 2), (GIB, 1), (-GIB, 1)])
def test_jobs_fit_the_cores_and_the_memory(monkeypatch, free, jobs):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    monkeypatch.setattr(progress, "available_memory", lambda: free)
    assert progress.job_count(3 * GIB) == jobs


@pytest.mark.parametrize(
    ("files", "gib"),
    [
        ({}, 16),
        ({"memory.max": "max", "memory.stat": f"anon {GIB}"}, 16),
        ({"memory.max": 64 * GIB, "memory.stat": f"anon {GIB}"}, 16),
        ({"memory.max": 4 * GIB, "memory.stat": f"anon {GIB}\nfile {2 * GIB}"}, 3),
        ({"memory/memory.limit_in_bytes": 4 * GIB, "memory/memory.stat": f"total_rss {GIB}"}, 3),
    ],
)
def test_memory_is_within_a_containers_limit(tmp_path, files, gib):
    (tmp_path / "memory").mkdir()
    (tmp_path / "meminfo").write_text(f"MemFree: 1 kB\nMemAvailable: {16 * 2**20} kB\n")
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    assert progress.available_memory(tmp_path, tmp_path) == gib * GIB
