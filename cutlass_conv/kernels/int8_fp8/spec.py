"""The kernels of the int8 and fp8 inference layers: one quantizes the input, one convolves it."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass_conv.generator.arch import ARCHS, Arch
from cutlass_conv.generator.spec import KernelSpec
from cutlass_conv.kernels.mma.spec import ImplicitGemmSpec, Iterator, Tile, emit
from cutlass_conv.problem import DType, Pass

# The first architecture whose `mma.sync` takes each type at a depth of 32.
FIRST_ARCH = {DType.S8: 80, DType.E4M3: 89}

# Tensor cores add fp8 products with fewer bits than fp32 has, so CUTLASS keeps a second set of sums
# and moves them to the first at each step. A warp then has registers for half as large a tile.
_WIDE_TILES = {DType.S8: Tile(128, 128, 64, 2, 2), DType.E4M3: Tile(128, 128, 64, 2, 4, 1)}
_SLIM_TILE = Tile(128, 64, 64, 2, 2)
_SMALL_TILE = Tile(64, 64, 64, 2, 2)  # in its place, where widening to fp16 takes more registers


@dataclass(frozen=True)
class Int8Fp8GemmSpec(ImplicitGemmSpec):
    """fprop from 8-bit operands. The output's type and layout are arguments."""

    family = "int8_fp8"
    element = DType.F32
    has_general_epilogue = False  # it dequantizes with a scale and a bias of its own

    @property
    def parameters(self) -> tuple[str, str]:
        return "int8_fp8/kernel.h", f"Int8Fp8Arguments<{self.epilogue_struct}>"

    @property
    def stages(self) -> int:
        """Four, unless `min_blocks` would then not fit on the smallest SM."""
        stage = (self.tile.m + self.tile.n) * self.tile.k
        return min(4, ARCHS["sm_89"].shared_per_block // (stage * self.min_blocks))

    def runs_on(self, arch: Arch) -> bool:
        return arch.number >= FIRST_ARCH[self.dtype]

    def source(self) -> str:
        stock, definition = emit(self.general)
        return self._source_with_functor(f"cutlass_conv::Int8Fp8Gemm<{stock}, Functor>", definition)


@dataclass(frozen=True)
class QuantizeSpec(KernelSpec):
    dtype: DType

    family = "int8_fp8"
    interface = 4
    parameters = "int8_fp8/quantize.h", "Params"

    @property
    def name(self) -> str:
        return f"quantize_{self.dtype.value}"

    @property
    def threads(self) -> int:
        return 256

    @property
    def min_blocks(self) -> int:
        return 4

    def runs_on(self, arch: Arch) -> bool:
        return arch.number >= FIRST_ARCH[self.dtype]

    def source(self) -> str:
        arguments = f"cutlass_conv::{self.dtype.value.capitalize()}, {self.threads}"
        return self._source("int8_fp8/quantize.h", f"cutlass_conv::Quantize<{arguments}>")


def is_widened(arch: Arch, dtype: DType) -> bool:
    """Whether ptxas assembles the type's `mma.sync` into conversions and fp16 instructions."""
    return dtype is DType.E4M3 and arch.number in (90, 100)


def int8_fp8_gemms(arch: Arch, dtype: DType) -> tuple[Int8Fp8GemmSpec, ...]:
    slim = _SMALL_TILE if is_widened(arch, dtype) else _SLIM_TILE
    return (
        Int8Fp8GemmSpec(Pass.FPROP, dtype, _WIDE_TILES[dtype]),
        Int8Fp8GemmSpec(Pass.FPROP, dtype, slim),
        Int8Fp8GemmSpec(Pass.FPROP, dtype, slim, Iterator.STEM),
    )


def int8_fp8_kernels(arch: Arch, dtype: DType, kind: Pass, rank: int) -> tuple[KernelSpec, ...]:
    if (
        (kind, rank) != (Pass.FPROP, 2)
        or dtype not in FIRST_ARCH
        or arch.number < FIRST_ARCH[dtype]
    ):
        return ()
    return (*int8_fp8_gemms(arch, dtype), QuantizeSpec(dtype))


def substitutes(spec: KernelSpec, arch: Arch) -> list[KernelSpec]:
    if not isinstance(spec, Int8Fp8GemmSpec):
        return []
    gemms = int8_fp8_gemms(arch, spec.dtype)
    return [one.serving(spec) for one in gemms if one.iterator is spec.iterator]
