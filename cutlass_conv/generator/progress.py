"""Running builds side by side, and saying what is being built."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from cutlass_conv.generator import processes
from cutlass_conv.generator.spec import KernelSpec

T = TypeVar("T")
_current = threading.local()
# For cgroups v2 and v1: the file with the limit, that with the usage, and the usage's name in it.
_CGROUP_MEMORY = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


def announce(what: str, seconds: int) -> None:
    """Tell the user, on stderr, why they are about to wait. Cached work is never announced."""
    if os.environ.get("CUTLASS_CONV_QUIET", "0") == "0":
        position = getattr(_current, "position", "")
        sys.stderr.write(f"cutlass_conv: {position}building {what} (about {seconds} s, once)\n")
        sys.stderr.flush()


def in_parallel(
    work: Callable[[KernelSpec], T], specs: Sequence[KernelSpec], jobs: int | None = None
) -> list[T]:
    """`work` on each spec, slowest first, as many at once as cores and memory allow."""
    if len(specs) <= 1:
        return [work(spec) for spec in specs]
    order = sorted(range(len(specs)), key=lambda i: -specs[i].build_seconds)

    def numbered(place: int, spec: KernelSpec) -> T:
        _current.position = f"[{place}/{len(specs)}] "
        return work(spec)

    with build_pool(jobs or job_count(max(spec.build_bytes for spec in specs))) as pool:
        futures = {i: pool.submit(numbered, place, specs[i]) for place, i in enumerate(order, 1)}
        for future in as_completed(futures.values()):
            future.result()  # A failure should not wait for the whole queue.
        return [futures[i].result() for i in range(len(specs))]


@contextmanager
def build_pool(jobs: int) -> Iterator[ThreadPoolExecutor]:
    """After a failure, the builds that have started finish. After Ctrl-C, they are killed."""
    pool = ThreadPoolExecutor(jobs)
    try:
        try:
            yield pool
        except Exception:
            pool.shutdown(cancel_futures=True)
            raise
        pool.shutdown()
    except (KeyboardInterrupt, SystemExit):
        with processes.interrupting():
            pool.shutdown(cancel_futures=True)
        raise


def job_count(bytes_per_job: int) -> int:
    return max(1, min(len(os.sched_getaffinity(0)), available_memory() // bytes_per_job))


def available_memory(proc: Path = Path("/proc"), cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Bytes that compilers may take: what the machine has free, within a container's limit."""
    fields = dict(line.split(":") for line in (proc / "meminfo").read_text().splitlines())
    free = int(fields["MemAvailable"].split()[0]) * 1024
    for limit, usage, name in _CGROUP_MEMORY:
        with suppress(OSError, ValueError, KeyError):  # no container, or its limit reads "max"
            used = dict(line.split() for line in (cgroup / usage).read_text().splitlines())
            return min(free, int((cgroup / limit).read_text()) - int(used[name]))
    return free
