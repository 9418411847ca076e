"""Child processes that end when their build is interrupted, and locks that survive a fork."""

from __future__ import annotations

import os
import signal
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from cutlass_conv.errors import CompileError


def fork_safe_lock() -> threading.RLock:
    """A lock for the life of the process. A fork waits for it, so no child inherits it held."""
    lock = threading.RLock()
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return lock


_lock = fork_safe_lock()
_running: set[subprocess.Popen] = set()
_interruptions: set[object] = set()
os.register_at_fork(after_in_child=_running.clear)
os.register_at_fork(after_in_child=_interruptions.clear)


def run(command: Sequence[str], folder: Path, env: Mapping[str, str]) -> tuple[int, str]:
    """The exit status and the output. It stays in our process group, and so shares our signals."""
    # Not a pipe, which a process forked meanwhile could hold open, nor a file on a full disk.
    with os.fdopen(os.memfd_create("output"), "w+b") as output:
        with _lock:
            check_interrupted()
            process = subprocess.Popen(
                command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
            _running.add(process)
        try:
            status = process.wait()
        except BaseException:
            _kill_with_descendants(process)
            process.wait()
            raise
        finally:
            with _lock:
                _running.discard(process)
        if status:
            check_interrupted()
        output.seek(0)
        return status, output.read().decode(errors="replace")


@contextmanager
def interrupting() -> Iterator[None]:
    """Kill every compiler of this process, and start none until the block ends.

    Only the main thread hears of Ctrl-C. This passes it on to the threads that build.
    """
    token = object()
    try:
        with _lock:
            _interruptions.add(token)
            for process in _running:
                _kill_with_descendants(process)
        yield
    finally:
        _interruptions.discard(token)


def check_interrupted() -> None:
    if _interruptions:
        raise CompileError("the build was interrupted")


def _kill_with_descendants(process: subprocess.Popen) -> None:
    """nvcc and g++ leave the work to their children, which would outlive them."""
    family: set[int] = set()
    newest = {process.pid} if process.returncode is None else set()
    while newest:
        _signal(newest, signal.SIGSTOP)  # so that they start no more
        family |= newest
        newest = {pid for pid, parent in _parents() if parent in family} - family
    _signal(family, signal.SIGKILL)


def _signal(pids: set[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def _parents() -> Iterator[tuple[int, int]]:
    for pid in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208
        with suppress(OSError, IndexError):  # it has just ended
            after_name = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2]
            yield int(pid), int(after_name.split()[1])
