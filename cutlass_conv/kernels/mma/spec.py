"""CUTLASS 2.x implicit-GEMM kernels: `mma.sync` on tensor cores, or plain FMAs on CUDA cores."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass
from enum import Enum
from functools import cache, cached_property
from typing import NamedTuple

from cutlass_conv.generator.arch import Arch
from cutlass_conv.kernels.common.functor import EpilogueSpec
from cutlass_conv.planning.grouping import STEM_CHANNELS
from cutlass_conv.problem import DType, Pass


class Iterator(Enum):
    """How a kernel walks its operands."""

    OPTIMIZED = "optimized"  # precomputed steps and masks; filters of up to 32 a side
    ANALYTIC = "analytic"  # works out every address; any filter, at any strides
    STEM = "stem"  # exactly four input channels, with several taps in one step of the mainloop


class Tile(NamedTuple):
    """A block's share of the GEMM, how its warps divide it, and the blocks that fit on an SM."""

    m: int
    n: int
    k: int
    warps_m: int
    warps_n: int
    min_blocks: int = 2


_TENSOR_CORE_TYPES = (DType.F16, DType.BF16, DType.TF32, DType.S8, DType.E4M3)

# Widest first. The narrow 16-bit tiles are for small groups, and for layers with few channels.
_HALF = (Tile(128, 128, 32, 2, 2), Tile(128, 64, 32, 2, 2), Tile(128, 32, 32, 4, 1, 3))
_HALF_WGRAD = (Tile(128, 128, 32, 2, 2), Tile(64, 128, 32, 2, 2), Tile(32, 128, 32, 1, 4, 3))
_TF32 = (Tile(128, 128, 16, 2, 2), Tile(128, 64, 16, 2, 2))
_TF32_WGRAD = (Tile(128, 128, 16, 2, 2), Tile(64, 128, 16, 2, 2))
_F32 = (Tile(128, 64, 8, 2, 2),)
_F32_WGRAD = (Tile(64, 128, 8, 2, 2),)
_F64 = (Tile(32, 32, 8, 2, 1),)
_TILES = {
    DType.F16: (_HALF, _HALF_WGRAD),
    DType.BF16: (_HALF, _HALF_WGRAD),
    DType.TF32: (_TF32, _TF32_WGRAD),
    DType.F32: (_F32, _F32_WGRAD),
    DType.F64: (_F64, _F64),
}


@dataclass(frozen=True)
class ImplicitGemmSpec(EpilogueSpec):
    """wgrad writes its sums in the accumulator's type; the other passes write `dtype`."""

    tile: Tile
    iterator: Iterator = Iterator.OPTIMIZED
    strided: bool = False  # 2D dgrad alone has a kernel of its own for strides above 1
    turing: bool = False  # no `cp.async`, and a shallower `mma.sync`

    family = "mma"
    may_measure = True
    stores_from_registers = False  # or else its sums pass through shared memory
    interface = 5
    has_host_side = True
    build_seconds = 10
    build_bytes = 2**30

    @cached_property
    def uses_tensor_cores(self) -> bool:
        return self.dtype in _TENSOR_CORE_TYPES

    @cached_property
    def may_write_planes(self) -> bool:
        return self.uses_tensor_cores and self.functor is None and not self.strided

    @property
    def has_flat_taps(self) -> bool:
        """Whether fprop or dgrad needs one stride that walks all the taps of a filter."""
        return self.iterator is Iterator.OPTIMIZED or (self.iterator, self.rank) == (
            Iterator.STEM,
            3,
        )

    @property
    def is_made_from_2d(self) -> bool:
        """Whether it is a 3D kernel that CUTLASS lacks: see `kernel3d.h`."""
        is_pipelined_dgrad = self.kind is Pass.DGRAD and self.stages == 2
        return self.rank == 3 and (self.iterator is Iterator.STEM or is_pipelined_dgrad)

    @cached_property
    def stages(self) -> int:
        return 2 if self.turing or self.dtype is DType.F64 else 4

    @property
    def general_name(self) -> str:
        unit = "mma" if self.uses_tensor_cores else "simt"
        kind = f"strided_{self.pass_name}" if self.strided else self.pass_name
        shape = f"{self.tile.m}x{self.tile.n}x{self.tile.k}_{self.stages}stage"
        suffix = "" if self.iterator is Iterator.OPTIMIZED else f"_{self.iterator.value}"
        return f"{unit}_{kind}_{self.dtype.value}_{shape}{suffix}"

    @cached_property
    def parameters(self) -> tuple[str, str]:
        return "mma/kernel.h", f"GemmArguments<{self.epilogue_struct}>"

    @cached_property
    def threads(self) -> int:
        return 32 * self.tile.warps_m * self.tile.warps_n

    @property
    def min_blocks(self) -> int:
        return self.tile.min_blocks

    @cached_property
    def shared_bytes(self) -> int:
        """The mainloop's stages, which the epilogue then reuses."""
        m, n, k = self.tile[:3]
        if not self.uses_tensor_cores and self.stages == 2:
            # An operand that is transposed on its way in has its rows skewed across the banks.
            transposed = {Pass.FPROP: 2, Pass.DGRAD: 1, Pass.WGRAD: 0}[self.kind]
            m += transposed * 128 // (k * self.dtype.size)
        return (m + n) * k * self.stages * self.dtype.size

    def runs_on(self, arch: Arch) -> bool:
        return super().runs_on(arch) and (self.turing or arch.number >= 80)

    def source(self) -> str:
        stock, definition = emit(self.general)
        if self.is_made_from_2d:
            iterators = f"cutlass_conv::{self.iterator.value.capitalize()}Iterators"
            stock = f"cutlass_conv::From2d<{stock}, {iterators}>"
        kernel = f"cutlass_conv::ImplicitGemm<{stock}, Functor>"
        return self._source_with_functor(kernel, definition, "mma/kernel3d.h" * (self.rank == 3))


def alignment(dtype: DType) -> int:
    """What the channel counts, strides and addresses of operands must divide by, in elements."""
    return dtype.vector if dtype in _TENSOR_CORE_TYPES else 1


@cache
def implicit_gemm_kernels(
    arch: Arch, dtype: DType, kind: Pass, rank: int = 2
) -> tuple[ImplicitGemmSpec, ...]:
    """Every kernel of the family for one pass. Rare cases get one tile, to keep builds few."""
    turing = arch.number < 80
    if dtype not in _TILES or (turing and dtype in (DType.BF16, DType.TF32)):
        return ()
    tiles = _TILES[dtype][kind is Pass.WGRAD]
    middle = tiles[len(tiles) // 2]
    variants = [(tile, Iterator.OPTIMIZED) for tile in tiles]
    if dtype is DType.F64 and kind is not Pass.WGRAD:
        variants = []  # it is for checking gradients, so the general iterator does for everything
    if kind is not Pass.WGRAD:
        variants.append((middle, Iterator.ANALYTIC))
    if (kind is Pass.FPROP and alignment(dtype) > 1) or (
        kind is Pass.WGRAD and rank == 2 and alignment(dtype) > STEM_CHANNELS
    ):
        variants.append((middle, Iterator.STEM))
    return tuple(
        ImplicitGemmSpec(kind, dtype, tile, iterator, strided, turing, rank=rank)
        for strided in ((False, True) if kind is Pass.DGRAD and rank == 2 else (False,))
        for tile, iterator in variants
        # Blackwell's ptxas spills in the widest strided dgrad, which has no register to spare.
        if not (strided and tile.n == 128 and arch.number >= 100)
    )


def substitutes(spec: EpilogueSpec, arch: Arch) -> list[ImplicitGemmSpec]:
    """The kernel that can do any problem of the type and pass of `spec`, with its epilogue."""
    family = implicit_gemm_kernels(arch, spec.dtype, spec.kind, spec.rank)
    plain = [one for one in family if one.iterator is Iterator.OPTIMIZED]
    analytic = [one for one in family if one.iterator is Iterator.ANALYTIC]
    return [one.serving(spec) for one in analytic or [plain[len(plain) // 2]]]  # any does for wgrad


@cache
def emit(spec: ImplicitGemmSpec) -> tuple[str, str]:
    """The name and the definition of CUTLASS's kernel type, from its Python API."""
    from cutlass_library import library as lib
    from cutlass_library.conv2d_operation import Conv2dOperation, EmitConv2dInstance
    from cutlass_library.conv3d_operation import Conv3dOperation, EmitConv3dInstance

    def element(dtype: DType) -> object:
        return getattr(lib.DataType, dtype.value)

    is_wgrad, is_stem = spec.kind is Pass.WGRAD, spec.iterator is Iterator.STEM
    is_3d = spec.rank == 3 and not spec.is_made_from_2d
    operand, sums = element(spec.dtype), element(spec.dtype.accumulator)
    shape, unit, math = [1, 1, 1], lib.OpcodeClass.Simt, lib.MathOperation.multiply_add
    if spec.uses_tensor_cores:
        shape, unit = [16, 8, 8 if spec.turing else 32 // spec.dtype.size], lib.OpcodeClass.TensorOp
    if spec.dtype is DType.S8:
        sums, math = lib.DataType.s32, lib.MathOperation.multiply_add_saturate
    instruction = lib.MathInstruction(shape, operand, operand, sums, unit, math)
    arch = 80 if spec.stages > 2 else 75 if spec.uses_tensor_cores else 50
    arch = 89 if spec.dtype is DType.E4M3 else arch
    warps = [spec.tile.warps_m, spec.tile.warps_n, 1]
    tile = lib.TileDescription(list(spec.tile[:3]), spec.stages, warps, instruction, arch, 1024)

    def tensor(dtype: DType, align: int) -> object:
        layout = lib.LayoutType.TensorNDHWC if is_3d else lib.LayoutType.TensorNHWC
        return lib.TensorDescription(element(dtype.storage), layout, align)

    full = alignment(spec.dtype)
    algorithm = {
        Iterator.OPTIMIZED: lib.IteratorAlgorithm.Optimized,
        Iterator.ANALYTIC: lib.IteratorAlgorithm.Analytic,
        Iterator.STEM: lib.IteratorAlgorithm["Optimized" if is_wgrad else "FixedChannels"],
    }[spec.iterator]
    is_unit_dgrad = spec.kind is Pass.DGRAD and not spec.strided
    if is_3d and spec.iterator is Iterator.ANALYTIC:
        is_unit_dgrad = False  # CUTLASS has that one for any stride only
    operation = (Conv3dOperation if is_3d else Conv2dOperation)(
        lib.ConvKind[spec.kind.value.capitalize()],
        algorithm,
        arch,
        tile,
        tensor(spec.dtype, STEM_CHANNELS if is_stem and not is_wgrad else full),
        tensor(spec.dtype, STEM_CHANNELS if is_stem else full),
        tensor(spec.element, min(full, spec.element.vector)),
        element(spec.dtype.accumulator),
        lib.StrideSupport.Unity if is_unit_dgrad else lib.StrideSupport.Strided,
        swizzling_functor=lib.SwizzlingFunctor[
            "StridedDgradIdentity1" if spec.strided else "Identity1"
        ],
    )
    emitter = EmitConv3dInstance() if is_3d else EmitConv2dInstance()
    definition = textwrap.dedent(emitter.emit(operation)).strip()
    return f"{operation.procedural_name()}_base", definition
