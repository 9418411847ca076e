"""From a spec to files in the cache: PTX, the cubin assembled from it, and the host side."""

from __future__ import annotations

import platform
import re
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from cutlass_conv.errors import CompileError, ToolchainError
from cutlass_conv.generator import cache, toolchain
from cutlass_conv.generator.arch import Arch
from cutlass_conv.generator.bundle import active_bundle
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
    # Whether it has `griddepcontrol.wait`. A bundle's kernel may be from before they all did.
    awaits_earlier_launches: bool = False

    @property
    def source(self) -> Path:
        return self.folder / "kernel.cu"

    @cached_property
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
    """`spec` for `arch`: from the bundle in use, else as `compiled` gives it. Needs no GPU."""
    _check(spec, arch)
    if (bundle := active_bundle()) is not None:
        if (folder := bundle.find(spec, arch)) is not None:
            return _read(spec, arch, folder, folder / "host.so" if spec.has_host_side else None)
        if reason := toolchain.why_no_compiling(arch):
            what = f"has no {spec.name} for {arch.name}, and {reason}"
            raise bundle.error(what, "Make it again for this model, dtype and pass")
    return compiled(spec, arch)


def compiled(spec: KernelSpec, arch: Arch) -> Build:
    """Compile `spec` for `arch`, unless the cache has it."""
    _check(spec, arch)
    source, target = spec.source(), spec.target(arch)
    nvcc, gxx = toolchain.find_nvcc(arch), toolchain.find_host_compiler()

    def compile_kernel(folder: Path) -> None:
        require_compiling(f"{spec.name} for {arch.name}")
        announce(f"{spec.name} for sm_{target}", spec.build_seconds)
        # The cubin comes from that very PTX, so the simulator and the GPU run the same program.
        back = ["-ccbin", str(gxx.path), f"-gencode=arch=compute_{target},code=sm_{target}"]
        with toolchain.shell_safe(folder) as work:
            (work / "kernel.cu").write_text(source)
            nvcc.run([*nvcc_flags(), f"-arch=compute_{target}", "-ptx", "kernel.cu"], work)
            log = nvcc.run([*back, "-Xptxas=-v", "-cubin", "kernel.ptx"], work)
        (folder / "ptxas.log").write_text(log)
        _check_complete(folder / "kernel.cubin")
        _read(spec, arch, folder, None)  # what cannot be read must not become an entry

    key = [*_inputs(source), *_NVCC_FLAGS, target, nvcc.version]
    folder = cache.entry(f"{spec.name}-sm_{target}", key, compile_kernel)
    host = _build_host(spec, source, nvcc, gxx) if spec.has_host_side else None
    return _read(spec, arch, folder, host)


def nvcc_flags() -> list[str]:
    """What any of our sources needs."""
    host = ["-ccbin", str(toolchain.find_host_compiler().path)]
    return [*_NVCC_FLAGS, *host, *_include_flags([toolchain.GLIBC_HEADERS])]


def require_compiling(what: str) -> None:
    if toolchain.is_compiling_off():
        raise ToolchainError(
            f"{what} is not in the cache, and {toolchain.SWITCHED_OFF}. Unset that, or set "
            "CUTLASS_CONV_BUNDLE to a folder made by cutlass-conv generate --bundle."
        )


def _check(spec: KernelSpec, arch: Arch) -> None:
    # The name goes into C++ source, and into paths.
    if not (spec.name.isascii() and spec.name.isidentifier()):
        raise ValueError(f"a kernel's name must be a C identifier, not {spec.name!r}")
    if not spec.runs_on(arch):
        raise ValueError(f"{spec.name} does not run on {arch.name}")


def _read(spec: KernelSpec, arch: Arch, folder: Path, host: Path | None) -> Build:
    log, ptx = (folder / "ptxas.log").read_text(), (folder / "kernel.ptx").read_text()
    return Build(
        spec.name,
        arch,
        folder,
        params_bytes=_number(rf"{spec.name}_param_0\[(\d+)\]", ptx, folder),
        registers=_number(r"Used (\d+) registers", log, folder),
        spill_bytes=sum(map(int, re.findall(r"(\d+) bytes spill stores", log))),
        host=host,
        awaits_earlier_launches="griddepcontrol.wait" in ptx,
    )


def _check_complete(cubin: Path) -> None:
    """A checksum would vouch for a file that was cut short as it was written. ELF's tables of
    segments and sections come last in a cubin, and its header says where they end."""
    image = cubin.read_bytes()
    segments, sections, *sizes = struct.unpack_from("<32x2Q6x4H", image.ljust(64, b"\xff"))
    if len(image) < max(segments + sizes[0] * sizes[1], sections + sizes[2] * sizes[3]):
        raise CompileError(f"nvcc left {cubin.name} unfinished: {toolchain.no_room(cubin.parent)}")


def _build_host(
    spec: KernelSpec, source: str, nvcc: toolchain.Compiler, gxx: toolchain.Compiler
) -> Path:
    flags = [*_HOST_FLAGS, *spec.host_flags]

    def compile_host(folder: Path) -> None:
        require_compiling(f"the host side of {spec.name}")
        (folder / "kernel.cu").write_text(source)
        includes = _include_flags(toolchain.cuda_headers(nvcc))
        gxx.run([*flags, *includes, "kernel.cu", "-o", "host.so"], folder)

    key = [*_inputs(source), *flags, nvcc.version, gxx.version, platform.machine()]
    return cache.entry(f"{spec.name}-host", key, compile_host) / "host.so"


def _include_flags(extra: Iterable[Path] = ()) -> list[str]:
    return [f"-I{path}" for path in (toolchain.OWN_HEADERS, *toolchain.cutlass_headers(), *extra)]


def _inputs(source: str) -> list[str]:
    """All that the source stands for: itself, the headers of ours that it reaches, and CUTLASS."""
    return [source, *toolchain.own_headers(source), toolchain.cutlass_version()]


def _number(pattern: str, text: str, folder: Path) -> int:
    if (found := re.search(pattern, text)) is None:
        raise CompileError(f"the compiler's output in {folder} has nothing like {pattern!r}")
    return int(found[1])
