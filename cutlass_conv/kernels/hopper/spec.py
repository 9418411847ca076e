"""Persistent sm_90a kernels: TMA loads, CUTLASS 3.x's `wgmma` mainloop, and TMA stores."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

from cutlass_conv.generator.arch import ARCHS, Arch
from cutlass_conv.kernels.common.functor import PER_CHANNEL, WHOLE, EpilogueSpec
from cutlass_conv.problem import DType, Pass, ceil_div

# All that TMA moves is made of subtiles: see `hopper/tiles.h`.
SUBTILE_ROWS, ROW_BYTES = 64, 128
_CONSUMERS = 2
_MOST_SUMS = 128 * 128  # that one consumer has registers for
_BARRIER_BYTES = 512
_NAME = re.compile(
    r"wgmma_(fprop|dgrad|wgrad)_(f16|bf16|tf32)_(\d+)x(\d+)x\d+_(\w+?)(?:_(\d+)stage)?", re.ASCII
)


class Tile(NamedTuple):
    """A block's part of the GEMM. Two warpgroups cooperate on each tile, or else take turns."""

    m: int
    n: int
    is_cooperative: bool = False


_LARGE, _SQUARE, _NARROW = Tile(128, 256, True), Tile(128, 128), Tile(128, 64)
_TALL, _SMALL = Tile(256, 128, True), Tile(64, 64)
_HALF: dict[Pass, tuple[Tile, ...]] = {
    Pass.FPROP: (_LARGE, _SQUARE, _NARROW, _TALL, _SMALL),
    Pass.DGRAD: (_LARGE, _SQUARE, _NARROW, _TALL),
    # Three subtiles are one row of a 3x3 filter over 64 channels.
    Pass.WGRAD: (_LARGE, Tile(128, 128, True), Tile(64, 192)),
}
# `wgmma` transposes 16-bit operands only, and the backward passes need that.
_TILES: dict[DType, dict[Pass, tuple[Tile, ...]]] = {
    DType.F16: _HALF,
    DType.BF16: _HALF,
    DType.TF32: {Pass.FPROP: (_SQUARE, _NARROW)},
}


def buffers_of(kernel: EpilogueSpec) -> int:
    """The buffers that one subtile takes in `epilogue.h`, for its outputs and whole operands."""
    has_norm_input = bool(kernel.functor and kernel.functor.norm_operands)
    wholes = min(2, kernel.operands.count(WHOLE) - has_norm_input)
    return max(kernel.outputs, wholes) + has_norm_input


@dataclass(frozen=True)
class HopperSpec(EpilogueSpec):
    """Clusters, and the width of the last tile, are up to each launch."""

    tile: Tile
    most_stages: int | None = None  # by default as many as fit

    family = "hopper"
    interface = 5
    may_measure = True
    build_seconds = 10
    build_bytes = 2**30

    @cached_property
    def depth(self) -> int:
        """How far one iteration of the mainloop goes along the sum."""
        return ROW_BYTES // self.dtype.size

    @cached_property
    def widths(self) -> tuple[int, ...]:
        """What a tile can be cut down to. `mainloop.h` has the same."""
        step = 32 if self.kind is Pass.FPROP else SUBTILE_ROWS
        narrower = (n for n in (32, 64, 96, 128, 192) if n < self.tile.n <= 4 * n and not n % step)
        return *narrower, self.tile.n

    @property
    def may_read_planes(self) -> bool:
        return self.rank == 2 and self.dtype.size == 2 and self.functor is None

    @cached_property
    def may_split(self) -> bool:
        """Whether the blocks of a cluster can split the sum of one tile."""
        if self.kind is not Pass.WGRAD:
            return not self.tile.is_cooperative
        return self.tile.m * self.tile.n * DType.F32.size <= self.stages * self._stage_bytes

    @cached_property
    def parameters(self) -> tuple[str, str]:
        parts = f"PixelLoads, PixelStores<PixelsInOrder<{self.rank}>, {self.epilogue_struct}>"
        parts = "WgradLoads, WgradStores" if self.kind is Pass.WGRAD else parts
        return "hopper/kernel.h", f"PersistentParams<{parts}>"

    @cached_property
    def slots(self) -> int:
        """Subtiles that each consumer's epilogue has buffers for. A large tile needs the room."""
        if self.kind is Pass.WGRAD:
            return 0
        is_shared = buffers_of(self) > 1
        most = (2 if self.tile.is_cooperative else 4) // (1 + is_shared)
        return max(n for n in range(1, most + 1) if self._subtiles % n == 0)

    @cached_property
    def refills(self) -> int:
        """How often a consumer has to wait for a buffer, in order to fetch a whole operand."""
        return self._subtiles // self.slots - 1

    @cached_property
    def stages(self) -> int:
        fit = (ARCHS["sm_90"].shared_per_block - self._other_bytes) // self._stage_bytes
        return min(fit, self.most_stages or fit)

    @property
    def general_name(self) -> str:
        shape = f"{self.tile.m}x{self.tile.n}x{self.depth}"
        schedule = "cooperative" if self.tile.is_cooperative else "pingpong"
        stages = f"_{self.most_stages}stage" if self.most_stages else ""
        return f"wgmma_{self.pass_name}_{self.dtype.value}_{shape}_{schedule}{stages}"

    @property
    def threads(self) -> int:
        return 128 * (1 + _CONSUMERS)

    @cached_property
    def shared_bytes(self) -> int:
        return self.stages * self._stage_bytes + self._other_bytes

    def target(self, arch: Arch) -> str:
        return "90a"

    def runs_on(self, arch: Arch) -> bool:
        return arch.number == 90

    def source(self) -> str:
        stock, definition = _emit(self.general, self.stages)
        options = f"{str(self.tile.is_cooperative).lower()}, {self.slots}, {self.shared_bytes}"
        options += f", {self._consumers}" if self._consumers else ""
        kernel = f"cutlass_conv::hopper::Persistent<{stock}, Functor, {self.rank}, {options}>"
        return self._source_with_functor(kernel, definition)

    @property
    def _consumers(self) -> str:
        """What takes the place of `FloatConsumers`, if anything."""
        return ""

    @property
    def _down(self) -> int:
        """A consumer's subtiles along M."""
        return self.tile.m // SUBTILE_ROWS // (_CONSUMERS if self.tile.is_cooperative else 1)

    @property
    def _subtiles(self) -> int:
        return self._down * self.tile.n // self.depth

    @property
    def _stage_bytes(self) -> int:
        return (self.tile.m + self.tile.n) * ROW_BYTES

    @property
    def _other_bytes(self) -> int:
        """The epilogue's buffers, and its per-channel operands for one step: see `epilogue.h`."""
        if not self.slots:
            return _BARRIER_BYTES
        buffers = self.slots * buffers_of(self) * SUBTILE_ROWS * ROW_BYTES
        step = self.slots if self.slots == self._subtiles else max(1, self.slots // 2)
        columns = ceil_div(step, self._down) * self.depth
        vectors = max(1, self.operands.count(PER_CHANNEL)) * columns * DType.F32.size
        return _CONSUMERS * (buffers + vectors) + _BARRIER_BYTES


@cache
def hopper_kernels(arch: Arch, dtype: DType, kind: Pass, rank: int = 2) -> tuple[HopperSpec, ...]:
    specs = (
        HopperSpec(kind, dtype, tile, rank=rank) for tile in _TILES.get(dtype, {}).get(kind, ())
    )
    return tuple(spec for spec in specs if spec.runs_on(arch))


def custom_spec(
    kind: Pass, dtype: DType, m: int, n: int, most_stages: int | None = None
) -> HopperSpec | str:
    """The kernel with this tile, or why there can be none."""
    tile = Tile(m, n, is_cooperative=m * n > _MOST_SUMS)
    if kind not in _TILES.get(dtype, {}):
        return "wgmma kernels take float16 and bfloat16, and float32 in fprop only"
    if m not in (64, 128, 256) or n not in (64, 128, 192, 256) or m * n > 2 * _MOST_SUMS:
        return "M must be 64, 128 or 256, N a multiple of 64 up to 256, and M x N at most 32768"
    spec = HopperSpec(kind, dtype, tile, most_stages)
    if most_stages is not None and not 2 <= most_stages == spec.stages:
        return f"this tile takes 2 to {HopperSpec(kind, dtype, tile).stages} stages"
    return spec


def custom_specs(name: str) -> list[HopperSpec]:
    """The kernel that `name` encodes, if it is one of this family."""
    if (found := _NAME.fullmatch(name)) is None:
        return []
    kind, dtype, m, n, _, stages = found.groups()
    spec = custom_spec(Pass(kind), DType(dtype), int(m), int(n), int(stages) if stages else None)
    return [spec] if isinstance(spec, HopperSpec) and spec.name == name else []


@cache
def _emit(spec: HopperSpec, stages: int) -> tuple[str, str]:
    """The name and the definition of CUTLASS's mainloop type, from its Python API."""
    from cutlass_library import library as lib
    from cutlass_library.conv3x_emitter import EmitConv3xInstance
    from cutlass_library.generator import ConvOperation3x

    element = getattr(lib.DataType, spec.dtype.storage.value)
    shape = [SUBTILE_ROWS, spec.tile.n, spec.depth // 4]
    sums = lib.DataType.s32 if spec.dtype is DType.S8 else lib.DataType.f32
    instruction = lib.MathInstruction(shape, element, element, sums, lib.OpcodeClass.TensorOp)
    tile = lib.TileDescription(
        [spec.tile.m, spec.tile.n, spec.depth], stages, [4, 1, 1], instruction, 90, 90
    )
    tensor = lib.TensorDescription(element, lib.LayoutType.TensorNHWC, spec.dtype.vector)
    operation = ConvOperation3x(
        lib.ConvKind[spec.kind.value.capitalize()],
        tile,
        tensor,
        tensor,
        tensor,
        kernel_schedule=lib.KernelScheduleType.ImplicitTmaWarpSpecializedSm90,
    )
    # The emitter also defines an epilogue and a kernel. Ours replace them, and merely naming
    # theirs would cost most of the build's time.
    name = f"{operation.procedural_name()}_mainloop"
    (definition,) = re.findall(rf"using {name} =[^;]+;", EmitConv3xInstance().emit(operation))
    return name, definition
