"""Finding and running nvcc and the host C++ compiler."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from cutlass_conv.errors import CompileError, ToolchainError
from cutlass_conv.generator.arch import Arch

OWN_HEADERS = Path(__file__).parent / "include"
_INSTALL_NVCC = "pip install 'cuda-toolkit[nvcc,nvvm,crt,cccl,cudart]>=13,<14', or set CUDA_HOME"
# The first nvcc release for each architecture; CUTLASS needs 12.0 for the rest.
_OLDEST_NVCC = {100: (12, 8), 120: (12, 8)}


@dataclass(frozen=True)
class Compiler:
    path: Path
    version: str

    def run(self, arguments: Sequence[str | Path], folder: Path) -> str:
        """Compile inside `folder`, and return what the compiler printed."""
        command = [str(self.path), *map(str, arguments)]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        output = done.stdout + done.stderr
        if done.returncode != 0:
            raise CompileError(
                f"{self.path.name} failed with status {done.returncode}:\n"
                f"{shlex.join(command)}\n{output[:6000]}"
            )
        return output


def find_nvcc(arch: Arch | None = None) -> Compiler:
    """nvcc from the package's own dependencies, else from CUDA_HOME, else from PATH."""
    path = next((path for path in _nvcc_candidates() if os.access(path, os.X_OK)), None)
    if path is None:
        raise ToolchainError(f"nvcc was not found, and kernels need it: {_INSTALL_NVCC}")
    found = re.search(r"V(\d+\.\d+\.\d+)", _version_text(path))
    if found is None:
        raise ToolchainError(f"{path} does not answer as nvcc does: {_INSTALL_NVCC}")
    release = tuple(int(part) for part in found[1].split("."))
    if arch is not None and release < _OLDEST_NVCC.get(arch.number, (12, 0)):
        raise ToolchainError(
            f"nvcc {found[1]} at {path} cannot target {arch.name}: {_INSTALL_NVCC}"
        )
    return Compiler(path, found[1])


def find_host_compiler() -> Compiler:
    """The g++ that nvcc, the kernels' host sides and the simulator use: CXX, else from PATH."""
    wanted = os.environ.get("CXX") or "g++"
    if (path := shutil.which(wanted)) is None:
        raise ToolchainError(
            f"the C++ compiler {wanted!r} was not found, and kernels need it: install g++ "
            "(apt install g++, or dnf install gcc-c++), or set CXX to its path"
        )
    return Compiler(Path(path), _version_text(Path(path)).partition("\n")[0])


@cache
def cuda_headers(nvcc: Compiler) -> tuple[Path, ...]:
    """The folders that nvcc itself searches. Asking it sees through links and wrapper scripts."""
    steps = nvcc.run(["--dryrun", "-E", "-x", "cu", os.devnull], Path(os.sep))
    lines = re.findall(r"^#\$ (?:SYSTEM_)?INCLUDES=(.*)$", steps, re.MULTILINE)
    words = [word.removeprefix("-I") for line in lines for word in shlex.split(line)]
    return tuple(Path(word).resolve() for word in words if word != "-isystem")


def cutlass_headers() -> tuple[Path, ...]:
    spec = find_spec("cutlass_library")
    if spec is None or spec.origin is None:
        raise ToolchainError("CUTLASS was not found: pip install nvidia-cutlass==4.2.0.0")
    source = Path(spec.origin).parent / "source"
    return source / "include", source / "tools" / "util" / "include"


@cache
def cutlass_version() -> str:
    text = (cutlass_headers()[0] / "cutlass" / "version.h").read_text()
    return ".".join(re.findall(r"#define CUTLASS_(?:MAJOR|MINOR|PATCH) (\d+)", text))


def _nvcc_candidates() -> Iterator[Path]:
    for folder in sys.path:
        yield Path(folder).absolute() / "nvidia" / "cu13" / "bin" / "nvcc"
    if home := os.environ.get("CUDA_HOME"):
        yield Path(home) / "bin" / "nvcc"
    if on_path := shutil.which("nvcc"):
        yield Path(on_path)


@cache
def _version_text(path: Path) -> str:
    return subprocess.run([path, "--version"], capture_output=True, text=True).stdout
