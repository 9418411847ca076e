"""From a spec to files in the cache: PTX, the cubin assembled from it, and the host side."""

from __future__ import annotations

import platform
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from cutlass_conv.errors import CompileError
from cutlass_conv.generator import cache, toolchain
from cutlass_conv.generator.arch import Arch
from cutlass_conv.generator.progress import announce
from cutlass_conv.generator.spec import KernelSpec

_NVCC_FLAGS = ("-std=c++17", "-DNDEBUG", "--expt-relaxed-constexpr")
_HOST_FLAGS = (
    *("-std=c++17", "-O1", "-DNDEBUG", "-w", "-fpermissive", "-fPIC", "-shared"),
    *("-fvisibility=hidden", "-Wl,-Bsymbolic", "-x", "c++"),
)


@dataclass(frozen=True)
class Build:
    """One compiled kernel. Its entry is called `name` and takes one struct of `params_bytes`."""

    name: str
    arch: Arch
    folder: Path
    params_bytes: int
    registers: int
    spill_bytes: int
    # The library that fills in the struct, where Python does not. Every architecture shares it.
    host: Path | None = None

    @property
    def source(self) -> Path:
        return self.folder / "kernel.cu"

    @property
    def ptx(self) -> Path:
        return self.folder / "kernel.ptx"

    @property
    def cubin(self) -> Path:
        return self.folder / "kernel.cubin"

    @property
    def log(self) -> Path:
        """What ptxas reported."""
        return self.folder / "ptxas.log"


def build(spec: KernelSpec, arch: Arch) -> Build:
    """Compile `spec` for `arch`, unless the cache has it. Needs no GPU."""
    if not spec.runs_on(arch):
        raise ValueError(f"{spec.name} does not run on {arch.name}")
    source, target = spec.source(), spec.target(arch)
    nvcc, gxx = toolchain.find_nvcc(arch), toolchain.find_host_compiler()

    def compile_kernel(folder: Path) -> None:
        announce(f"{spec.name} for sm_{target}", spec.build_seconds)
        (folder / "kernel.cu").write_text(source)
        front = [*_NVCC_FLAGS, "-ccbin", str(gxx.path), *_include_flags()]
        nvcc.run([*front, f"-arch=compute_{target}", "-ptx", "kernel.cu"], folder)
        # The cubin comes from that very file, so the simulator and the GPU run the same program.
        back = ["-ccbin", str(gxx.path), f"-gencode=arch=compute_{target},code=sm_{target}"]
        log = nvcc.run([*back, "-Xptxas=-v", "-cubin", "kernel.ptx"], folder)
        (folder / "ptxas.log").write_text(log)

    key = [*_inputs(source), *_NVCC_FLAGS, target, nvcc.version]
    folder = cache.entry(f"{spec.name}-sm_{target}", key, compile_kernel)
    log, ptx = (folder / "ptxas.log").read_text(), (folder / "kernel.ptx").read_text()
    return Build(
        spec.name,
        arch,
        folder,
        params_bytes=_number(rf"{spec.name}_param_0\[(\d+)\]", ptx, folder),
        registers=_number(r"Used (\d+) registers", log, folder),
        spill_bytes=sum(map(int, re.findall(r"(\d+) bytes spill stores", log))),
        host=_build_host(spec, source, nvcc, gxx) if spec.has_host_side else None,
    )


def _build_host(
    spec: KernelSpec, source: str, nvcc: toolchain.Compiler, gxx: toolchain.Compiler
) -> Path:
    flags = [*_HOST_FLAGS, *spec.host_flags]

    def compile_host(folder: Path) -> None:
        (folder / "kernel.cu").write_text(source)
        includes = _include_flags(toolchain.cuda_headers(nvcc))
        gxx.run([*flags, *includes, "kernel.cu", "-o", "host.so"], folder)

    key = [*_inputs(source), *flags, nvcc.version, gxx.version, platform.machine()]
    return cache.entry(f"{spec.name}-host", key, compile_host) / "host.so"


def _include_flags(extra: Iterable[Path] = ()) -> list[str]:
    return [f"-I{path}" for path in (toolchain.OWN_HEADERS, *toolchain.cutlass_headers(), *extra)]


def _inputs(source: str) -> list[str]:
    """All that the source stands for: itself, the headers of ours that it reaches, and CUTLASS."""
    texts, seen = [source], set()
    for text in texts:
        for header in re.findall(r'#include "(cutlass_conv/[^"]+)"', text):
            if header not in seen:
                seen.add(header)
                texts.append((toolchain.OWN_HEADERS / header).read_text())
    return [*texts, toolchain.cutlass_version()]


def _number(pattern: str, text: str, folder: Path) -> int:
    if (found := re.search(pattern, text)) is None:
        raise CompileError(f"the compiler's output in {folder} has nothing like {pattern!r}")
    return int(found[1])
