"""The kernels for a stem: a 2D layer with at most four input channels, in a 16-bit type."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass_conv.generator.arch import KIB, Arch
from cutlass_conv.generator.spec import CUDA_TYPES
from cutlass_conv.kernels.common.functor import PER_CHANNEL, EpilogueSpec
from cutlass_conv.kernels.hopper.spec import ROW_BYTES, SUBTILE_ROWS, buffers_of
from cutlass_conv.problem import DType, Pass, round_up

SUBTILE_BYTES = SUBTILE_ROWS * ROW_BYTES


@dataclass(frozen=True)
class StemSpec(EpilogueSpec):
    is_hopper: bool  # `wgmma` and TMA; else `mma.sync`

    family = "stem"
    build_seconds = 5

    @property
    def parameters(self) -> tuple[str, str]:
        header, gradient = "stem/mma_sync.h", "Tensor"
        stores = f"DirectStores<{self.epilogue_struct}>"
        if self.is_hopper:
            header, gradient = "stem/wgmma.h", "TensorMap"
            stores = f"PixelStores<TmaPatches, {self.epilogue_struct}>"
        is_wgrad = self.kind is Pass.WGRAD
        return header, f"WgradParams<{gradient}>" if is_wgrad else f"FpropParams<{stores}>"

    @property
    def general_name(self) -> str:
        return f"{'wg' * self.is_hopper}mma_{self.pass_name}_{self.dtype.value}_stem"

    @property
    def threads(self) -> int:
        return 128

    @property
    def min_blocks(self) -> int:
        """The loads of one block overlap the products of the others."""
        return 2 if self.kind is Pass.WGRAD else 3

    @property
    def shared_bytes(self) -> int:
        return (112 if self.is_hopper else 96) * KIB

    @property
    def storage_bytes(self) -> int:
        """The start of shared memory, whose layout no launch changes."""
        if self.kind is Pass.WGRAD:
            return 2 * SUBTILE_BYTES + KIB
        vectors = max(1, self.operands.count(PER_CHANNEL)) * SUBTILE_ROWS * DType.F32.size
        return round_up(buffers_of(self) * SUBTILE_BYTES + vectors + 16, KIB) * self.is_hopper

    def target(self, arch: Arch) -> str:
        return "90a" if self.is_hopper else super().target(arch)

    def runs_on(self, arch: Arch) -> bool:
        return arch.number >= 80 and self.is_hopper == (arch.number == 90)

    def source(self) -> str:
        unit = f"{'OnWgmma' if self.is_hopper else 'OnMmaSync'}<{CUDA_TYPES[self.dtype]}>"
        definition = f"using Unit = cutlass_conv::stem::{unit};"
        if self.kind is Pass.WGRAD:
            kernel = (
                f"cutlass_conv::stem::Wgrad<Unit, {CUDA_TYPES[self.dtype]}, {self.storage_bytes}>"
            )
            return self._source(self.parameters[0], kernel, definition)
        kernel = f"cutlass_conv::stem::Fprop<Unit, Functor, {self.storage_bytes}>"
        return self._source_with_functor(kernel, definition)


def stem_kernels(arch: Arch, dtype: DType, kind: Pass, rank: int = 2) -> tuple[StemSpec, ...]:
    spec = StemSpec(kind, dtype, is_hopper=arch.number == 90)
    exists = spec.runs_on(arch) and dtype.size == 2 and kind is not Pass.DGRAD and rank == 2
    return (spec,) if exists else ()
