"""The kernels of the int8 and fp8 layers: one quantizes the input, the others convolve."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from cutlass_conv.generator.arch import ARCHS, KIB, Arch
from cutlass_conv.generator.spec import CUDA_TYPES, KernelSpec
from cutlass_conv.kernels.common.functor import EpilogueSpec
from cutlass_conv.kernels.hopper import spec as hopper
from cutlass_conv.kernels.int8_fp8.epilogue import results_of
from cutlass_conv.kernels.mma.spec import ImplicitGemmSpec, Iterator, Tile, emit
from cutlass_conv.problem import DType, Pass

# The first architecture whose `mma.sync` takes each type at a depth of 32.
FIRST_ARCH = {DType.S8: 80, DType.E4M3: 89}

# Tensor cores add fp8 products with fewer bits than fp32 has, so a kernel keeps a second set of
# sums and moves them to the first at each step. A warp then has registers for half as large a tile.
_WIDE_TILES = {DType.S8: Tile(128, 128, 64, 2, 2), DType.E4M3: Tile(128, 128, 64, 2, 4, 1)}
_SLIM_TILE = Tile(128, 64, 64, 2, 2)
_SMALL_TILE = Tile(64, 64, 64, 2, 2)  # in its place, where widening to fp16 takes more registers
_WGMMA_TILES = {
    DType.S8: (hopper.Tile(128, 128), hopper.Tile(128, 64)),
    DType.E4M3: (hopper.Tile(128, 128, True), hopper.Tile(128, 64)),
}


class _Dequantizing(EpilogueSpec):
    """fprop from 8-bit operands, with `RegisterEpilogue`."""

    family = "int8_fp8"
    has_general_epilogue = False  # it dequantizes with a scale and a bias of its own
    may_measure = False

    @property
    def element(self) -> DType:
        """It only says how precise the functor's approximations have to be."""
        is_short = self.functor and not any("<float>" in one for one in results_of(self))
        return DType.F16 if is_short else DType.F32

    @property
    def _results(self) -> str:
        return f"std::tuple<{', '.join(f'cutlass_conv::{one}' for one in results_of(self))}>"


@dataclass(frozen=True)
class Int8Fp8GemmSpec(_Dequantizing, ImplicitGemmSpec):
    """On `mma.sync`."""

    interface = 6
    stores_from_registers = True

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
        if self.is_made_from_2d:
            stock = f"cutlass_conv::From2d<{stock}, cutlass_conv::StemIterators>"
        if self.rank == 3:
            if self.dtype is DType.S8:  # the 3D emitter ignores the instruction's operation
                definition = definition.replace("OpMultiplyAdd,", "OpMultiplyAddSaturate,")
            definition = f'#include "mma/kernel3d.h"\n\n{definition}'
        kernel = f"cutlass_conv::Int8Fp8Gemm<{stock}, Functor, {self._results}>"
        return self._source_with_functor(kernel, definition)


@dataclass(frozen=True)
class Int8Fp8HopperSpec(_Dequantizing, hopper.HopperSpec):
    """On TMA and `wgmma`. Its epilogue takes no shared memory, and its tiles are never cut down."""

    interface = 1
    slots = 0

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.tile.n,)

    @property
    def parameters(self) -> tuple[str, str]:
        stores = f"DequantizingStores<{self.epilogue_struct}>"
        return "int8_fp8/wgmma.h", f"PersistentParams<PixelLoads, {stores}>"

    @property
    def _consumers(self) -> str:
        return f"cutlass_conv::hopper::CodeConsumers<{self._results}>"


@dataclass(frozen=True)
class CodeStemSpec(_Dequantizing):
    """For up to four channels in 2D. It quantizes its own input."""

    interface = 1
    iterator = Iterator.STEM  # of the kernel that takes its place where it cannot serve
    threads = 128
    shared_bytes = 96 * KIB
    build_seconds = 5

    @property
    def general_name(self) -> str:
        return f"mma_fprop_{self.dtype.value}_stem"

    @property
    def parameters(self) -> tuple[str, str]:
        return "int8_fp8/stem.h", f"StemArguments<{self.epilogue_struct}>"

    @property
    def min_blocks(self) -> int:
        return 3 if self.dtype is DType.S8 else 2

    def runs_on(self, arch: Arch) -> bool:
        return arch.number >= FIRST_ARCH[self.dtype]

    def source(self) -> str:
        arguments = f"{CUDA_TYPES[self.dtype]}, Functor, {self._results}, {self.threads}"
        return self._source_with_functor(f"cutlass_conv::CodeStem<{arguments}>")


@dataclass(frozen=True)
class QuantizeSpec(KernelSpec):
    dtype: DType

    family = "int8_fp8"
    interface = 6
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
        arguments = f"{CUDA_TYPES[self.dtype]}, {self.threads}"
        return self._source("int8_fp8/quantize.h", f"cutlass_conv::Quantize<{arguments}>")


def is_widened(arch: Arch, dtype: DType) -> bool:
    """Whether ptxas assembles the type's `mma.sync` into conversions and fp16 instructions."""
    return dtype is DType.E4M3 and arch.number in (90, 100)


@cache
def int8_fp8_gemms(arch: Arch, dtype: DType, rank: int = 2) -> tuple[Int8Fp8GemmSpec, ...]:
    """Where `wgmma` takes the dense layers, a slim tile does for the rest."""
    slim = _SMALL_TILE if is_widened(arch, dtype) else _SLIM_TILE
    variants = [(slim, Iterator.OPTIMIZED), (slim, Iterator.STEM)]
    if not int8_fp8_wgmmas(arch, dtype, rank):
        variants.insert(0, (_WIDE_TILES[dtype], Iterator.OPTIMIZED))
    return tuple(Int8Fp8GemmSpec(Pass.FPROP, dtype, *one, rank=rank) for one in variants)


@cache
def int8_fp8_wgmmas(arch: Arch, dtype: DType, rank: int = 2) -> tuple[Int8Fp8HopperSpec, ...]:
    specs = (Int8Fp8HopperSpec(Pass.FPROP, dtype, tile, rank=rank) for tile in _WGMMA_TILES[dtype])
    return tuple(spec for spec in specs if spec.runs_on(arch))


def int8_fp8_kernels(arch: Arch, dtype: DType, kind: Pass, rank: int) -> tuple[KernelSpec, ...]:
    if kind is not Pass.FPROP or dtype not in FIRST_ARCH or arch.number < FIRST_ARCH[dtype]:
        return ()
    gemms = *int8_fp8_wgmmas(arch, dtype, rank), *int8_fp8_gemms(arch, dtype, rank)
    return (*gemms, *[CodeStemSpec(kind, dtype)] * (rank == 2), QuantizeSpec(dtype))


def substitutes(spec: KernelSpec, arch: Arch) -> list[KernelSpec]:
    """The slim tile, which takes any size."""
    if not isinstance(spec, _Dequantizing):
        return []
    iterator = getattr(spec, "iterator", Iterator.OPTIMIZED)
    gemms = int8_fp8_gemms(arch, spec.dtype, spec.rank)[-2:]
    found: list[KernelSpec] = [one.serving(spec) for one in gemms if one.iterator is iterator]
    return found + [QuantizeSpec(spec.dtype)] * isinstance(spec, CodeStemSpec)
