"""Real builds that race, are killed, or run out of room. `tests/generator` has the cache alone."""

import errno
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from cutlass_conv.errors import CompileError, ToolchainError
from cutlass_conv.generator import cache, toolchain
from tests.deployment.building import Small, cubin_digest
from tests.generator.test_toolchain import script

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def right():
    """From the shared cache: it is set up before `root` is."""
    return cubin_digest()


@pytest.fixture(autouse=True)
def root(right, tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLASS_CONV_CACHE", str(tmp_path / "mémoire cache"))
    monkeypatch.delenv("CUTLASS_CONV_QUIET", raising=False)
    return tmp_path / "mémoire cache"


@pytest.fixture
def start():
    """Starts builders, each in a process group of its own, so that a failed test leaves none."""
    started = []

    def start(*arguments):
        command = [sys.executable, "-m", "tests.deployment.building", *map(str, arguments)]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        started.append(subprocess.Popen(command, cwd=ROOT, text=True, process_group=0, **pipes))
        assert started[-1].stdout.readline() == "ready\n"
        return started[-1]

    yield start
    for process in started:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


def go(process):
    print(file=process.stdin, flush=True)
    return process


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def folders(root):
    return [path for path in root.iterdir() if path.is_dir()]


class Endless:
    """An nvcc that, like the real one, leaves the work to a child. This work never ends."""

    def __init__(self, folder):
        self._notes = folder / "pids"
        self._notes.touch()
        body = f"echo half > kernel.ptx; sleep 1000 & echo $$ $! >> '{self._notes}'; wait"
        self.path = script(folder / "nvcc", body)

    def wait_until_running(self, count):
        wait_for(lambda: len(self._notes.read_text().split()) == 2 * count)
        return self._notes.read_text().split()


def test_eight_processes_on_a_cold_cache_compile_once(start, right, root):
    racers = [go(racer) for racer in [start(1) for _ in range(8)]]
    results = [racer.communicate() for racer in racers]
    assert [out.strip() for out, _ in results] == [right] * 8, results
    assert sum("building small0" in errors for _, errors in results) == 1
    assert folders(root) == cache.entries()


def test_a_process_killed_while_its_compiler_runs_on(start, right, root, tmp_path):
    nvcc = Endless(tmp_path)
    victim = go(start(1, nvcc.path))
    orphans = nvcc.wait_until_running(1)
    victim.kill()
    victim.wait()
    assert (cache.entries(), len(folders(root))) == ([], 1)
    assert cubin_digest() == right
    assert all(map(is_alive, orphans)), "the lock was free while they ran"
    assert folders(root) == cache.entries()


@pytest.mark.parametrize("builds", [1, 5])
def test_ctrl_c_ends_the_compilers_and_leaves_nothing(start, root, tmp_path, builds):
    """The signal goes to Python alone. A terminal would send it to the compilers too."""
    nvcc = Endless(tmp_path)
    victim = go(start(builds, nvcc.path))
    compilers = nvcc.wait_until_running(min(builds, 2))
    victim.send_signal(signal.SIGINT)
    assert victim.communicate(timeout=120)[1].endswith("KeyboardInterrupt\n")
    wait_for(lambda: not any(map(is_alive, compilers)))
    assert not folders(root)


def test_ctrl_c_reaches_a_thread_that_waits_for_another_process(start, tmp_path):
    nvcc = Endless(tmp_path)
    go(start(1, nvcc.path))
    others = nvcc.wait_until_running(1)
    victim = go(start(2, nvcc.path))
    nvcc.wait_until_running(2)
    victim.send_signal(signal.SIGINT)
    assert victim.communicate(timeout=120)[1].endswith("KeyboardInterrupt\n")
    assert all(map(is_alive, others))


@pytest.mark.parametrize(
    "body",
    [
        "echo 'cannot write kernel.ptx: No space left on device'; exit 1",
        # A compiler that does not notice that its last write failed.
        'cp "$WHOLE"/*ptx .; head -c -1 "$WHOLE"/*cubin > kernel.cubin; cat "$WHOLE"/*log',
    ],
    ids=["reported", "silent"],
)
def test_a_disk_that_fills_under_the_compiler(body, root, tmp_path, monkeypatch):
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("CUTLASS_CONV_CACHE", str(tmp_path / "roomy"))
        cubin_digest()
        (whole,) = cache.entries()
    monkeypatch.setenv("WHOLE", str(whole))
    fake = toolchain.Compiler(script(tmp_path / "nvcc", body), "13.0.0")
    monkeypatch.setattr(toolchain, "find_nvcc", lambda _: fake)
    with pytest.raises(CompileError, match=r"looks full: free some space.*CUTLASS_CONV_CACHE"):
        cubin_digest()
    assert not folders(root)


@pytest.mark.parametrize("name", ["kernel.cu", "ptxas.log", "manifest.json"])
def test_a_disk_that_fills_under_our_own_writes(name, root, monkeypatch):
    write_text = Path.write_text

    def write(path, text):
        if path.name == name:
            write_text(path, text[:5])
            raise OSError(errno.ENOSPC, "No space left on device")
        write_text(path, text)

    monkeypatch.setattr(Path, "write_text", write)
    with pytest.raises(OSError, match=r"No space.*small0.*free some space.*CUTLASS_CONV_CACHE"):
        cubin_digest()
    assert not folders(root)


def test_paths_never_reach_a_shell(right, tmp_path, monkeypatch):
    """nvcc quotes paths for a shell, which would still expand these."""
    mark = tmp_path / "expanded"
    monkeypatch.setenv("MARK", str(mark))
    (odd := tmp_path / 'a "b" $(touch $MARK) `touch $MARK`').mkdir()
    monkeypatch.setenv("CUTLASS_CONV_CACHE", str(odd / "cache"))
    monkeypatch.setenv("TMPDIR", str(odd))
    assert cubin_digest() == right
    assert len(cache.entries()) == 1

    (odd / "g++").symlink_to(toolchain.find_host_compiler().path)
    monkeypatch.setenv("CXX", str(odd / "g++"))
    with pytest.raises(ToolchainError, match=r"shell.*set CXX"):
        cubin_digest()
    assert not mark.exists()


@pytest.mark.parametrize("name", ["a(){}", "../up", "é", "1st", "a b", "a\n", ""])
def test_names_never_reach_source_or_paths(name, root):
    with pytest.raises(ValueError, match="must be a C identifier"):
        cubin_digest(Small(name))
    assert not root.exists()
