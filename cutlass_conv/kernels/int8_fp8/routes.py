"""Routes for the int8 and fp8 layers: quantize the input, then convolve it with a packed weight."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from cutlass_conv.devices.base import DeviceInfo
from cutlass_conv.generator.arch import ARCHS, WARP, Arch
from cutlass_conv.kernels.common.functor import epilogue_fields, specialize
from cutlass_conv.kernels.hopper.gemms import pixel_gemm
from cutlass_conv.kernels.hopper.launches import pixel_loads
from cutlass_conv.kernels.hopper.routes import split_counts
from cutlass_conv.kernels.hopper.tiling import Tiling, Traffic
from cutlass_conv.kernels.int8_fp8 import epilogue
from cutlass_conv.kernels.int8_fp8.quantizing import run_of, stage_codes
from cutlass_conv.kernels.int8_fp8.spec import (
    CodeStemSpec,
    Int8Fp8GemmSpec,
    Int8Fp8HopperSpec,
    int8_fp8_gemms,
    int8_fp8_wgmmas,
    is_widened,
)
from cutlass_conv.kernels.int8_fp8.stem import launch_stem, padded_rows
from cutlass_conv.kernels.mma import spec as mma
from cutlass_conv.kernels.mma.launches import gemm_output, pixel_launch
from cutlass_conv.kernels.mma.routes import can_do, most_bytes
from cutlass_conv.planning import staging
from cutlass_conv.planning.cost import Work
from cutlass_conv.planning.flattening import can_flatten, flattened, kernel_problem
from cutlass_conv.planning.grouping import STEM_CHANNELS, GroupPacking, groups_per_tile
from cutlass_conv.planning.plan import Declined, Draft, Fields, Route, last_resort
from cutlass_conv.planning.request import AnyTask, Task
from cutlass_conv.planning.splitting import pieces
from cutlass_conv.planning.support import why_unsupported
from cutlass_conv.planning.views import View, packed_strides
from cutlass_conv.problem import DType, Problem, ceil_div, round_up

# Inputs reach -128, and weights stop at 127 either way.
MOST_INT8_TERMS = (2**31 - 1) // (128 * 127)
_PACKED_WIDTH = 64  # the depth of every `mma.sync` tile, and the width of the slimmest
_MOST_RUNS = 2**30
# Assumed: the share of the time that the tensor cores work, if a lone warpgroup stops to promote.
_BUSY_WHILE_PROMOTING = 0.7


@dataclass(frozen=True)
class Quantized:
    """The arithmetic of a task that has the true problem and a packed W. X is floats, or codes.

    Its epilogue's scale is the weight's, and it has no residual.
    """

    input_scale: View | None
    input_offset: View | None = None
    key = "quantized"


def packing(c: int, k: int, groups: int) -> GroupPacking:
    """For `c` channels and `k` filters in all. A change needs a new format of checkpoints."""
    most = groups_per_tile(c // groups, k // groups, groups, _PACKED_WIDTH)
    joined = max(n for n in range(1, most + 1) if groups % n == 0)
    groups, channels = groups // joined, c // groups * joined
    is_stem = groups == 1 and c <= STEM_CHANNELS
    padded = STEM_CHANNELS if is_stem else round_up(channels, DType.S8.vector)
    return GroupPacking(groups, joined, channels, padded)


def why_no_int8_fp8_kernel(problem: Problem) -> str | None:
    """None if the 8-bit kernels can do this forward pass."""
    packed = _packed(problem)
    terms = problem.taps * problem.c_per_group
    if problem.dtype is DType.S8 and terms > MOST_INT8_TERMS:
        return f"a sum of {terms} products could overflow int32, which holds {MOST_INT8_TERMS}"
    if not _able(packed, ARCHS["sm_89"]):  # architectures differ only in their tiles
        return "the filter is too large for the 8-bit kernels"
    if packed.input_pixels * ceil_div(packed.c, packed.dtype.vector) > _MOST_RUNS:
        return "the input is too large for 32-bit indices; use a smaller batch"
    return why_unsupported(packed)


def routes(task: AnyTask, info: DeviceInfo, names: Collection[str]) -> Iterator[Route]:
    if not (isinstance(task, Task) and isinstance(task.arithmetic, Quantized)):
        return
    problem = _packed(kernel_problem(task))
    is_dense = task.problem.groups == 1 and problem.c > STEM_CHANNELS
    is_stem = task.problem.groups == 1 and not is_dense
    wgmmas = int8_fp8_wgmmas(info.arch, problem.dtype, problem.rank) if is_dense else ()
    for kernel in wgmmas:
        staged = _as_if_staged(task)
        tilings = [Tiling(kernel, size) for size in (1, 2)[: info.sm_count]]
        tilings += (Tiling(kernel, n, True) for n in split_counts(kernel, staged, info))
        for tiling in tilings:
            estimate = partial(_estimate, tiling, staged, info)
            yield WgmmaRoute(kernel, tiling.cluster_size, tiling.splits_sum, estimate=estimate)
    if (
        is_stem
        and task.problem.rank == 2
        and task.x.dtype.size > 1
        and not task.arithmetic.input_offset
    ):
        yield StemRoute(CodeStemSpec(task.kind, problem.dtype))
    for gemm in _able(problem, info.arch):
        yield MmaRoute(gemm, estimate=last_resort if wgmmas else None)


@dataclass(frozen=True)
class _Route(Route):
    kernel: Int8Fp8GemmSpec | Int8Fp8HopperSpec | CodeStemSpec

    def add(self, draft: Draft, task: Task) -> None:
        assert isinstance(task.arithmetic, Quantized)
        input_scale, given, rank = task.arithmetic.input_scale, task.epilogue, self.kernel.rank
        task = _without_unread_pixels(task)
        own, problem = task.problem, _packed(task.problem)
        shape = problem.groups, problem.k_per_group, problem.c_per_group
        task = replace(
            task,
            problem=problem,
            x=self.source(draft, task, problem),
            w=staging.stage_filter(draft, task.w, run_of(problem), shape),
            epilogue=epilogue.after_dequantizing(given),
            diagonal=(own.c_per_group, own.k_per_group) if problem.groups < own.groups else None,
        )
        # Only the first output may have its channels apart.
        in_place = can_flatten(task, rank) and all(
            v.has_adjacent_channels for v in task.more_outputs
        )
        with staging.staged_outputs(draft, task, in_place=in_place) as task:
            kernel = specialize(draft, self.kernel, epilogue.functor_of(task))
            for piece in _pieces(flattened(task, rank), self.most_bytes(draft)):
                with staging.close_frames(draft, piece) as ready:
                    scales = epilogue.dequantization(ready, input_scale, given)
                    self.launch(draft, kernel, ready, scales)

    def source(self, draft: Draft, task: Task, packed: Problem) -> View:
        assert isinstance(task.arithmetic, Quantized)
        own = task.arithmetic
        return stage_codes(draft, task.x, own.input_scale, own.input_offset, packed)

    def most_bytes(self, draft: Draft) -> int:
        return draft.options.max_bytes

    @abstractmethod
    def launch(self, draft: Draft, kernel: Any, task: Task, dequantization: Fields) -> None: ...


@dataclass(frozen=True)
class MmaRoute(_Route):
    kernel: Int8Fp8GemmSpec

    def most_bytes(self, draft: Draft) -> int:
        return most_bytes(draft, self.kernel)

    def launch(
        self, draft: Draft, kernel: Int8Fp8GemmSpec, task: Task, dequantization: Fields
    ) -> None:
        gemm, blocks, count = pixel_launch(draft, kernel, task)
        work = count()
        # That has counted the outputs, and the functor's arithmetic.
        tile, more = kernel.tile, epilogue.instructions(task) - kernel.epilogue_instructions
        operands = epilogue.l2_bytes(task, tile.m // tile.warps_m, task.epilogue.operands)
        work = work._replace(
            macs_per_second=work.macs_per_second / (1 + is_widened(draft.info.arch, kernel.dtype)),
            l2_bytes=work.l2_bytes + operands,
            instructions=work.instructions + blocks * tile.m * tile.n * more / WARP,
        )
        draft.launch(kernel, {"gemm": gemm, "dequantization": dequantization}, blocks, work)


@dataclass(frozen=True)
class StemRoute(_Route):
    kernel: CodeStemSpec

    def source(self, draft: Draft, task: Task, packed: Problem) -> View:
        if max(task.x.narrow(0, 0, 1).span, padded_rows(task)) >= draft.options.max_bytes:
            raise Declined("one image is too large for 32-bit offsets")
        if task.w.flat_stride(0, -1) != 1:
            raise Declined("the kernel takes no strides for the weight")
        return task.x

    def launch(
        self, draft: Draft, kernel: CodeStemSpec, task: Task, dequantization: Fields
    ) -> None:
        launch_stem(draft, kernel, task, dequantization)


@dataclass(frozen=True)
class WgmmaRoute(_Route):
    """The blocks of a cluster share each load of the weight, or else split a sum."""

    kernel: Int8Fp8HopperSpec
    cluster_size: int
    splits_sum: bool

    @property
    def settings(self) -> Mapping[str, int]:
        return {"splits" if self.splits_sum else "cluster_size": self.cluster_size}

    def launch(
        self, draft: Draft, kernel: Int8Fp8HopperSpec, task: Task, dequantization: Fields
    ) -> None:
        tiling = Tiling(kernel, self.cluster_size, self.splits_sum)
        schedule, work = _scheduled(tiling, task, draft.info)
        stores = {
            "output": gemm_output(kernel, task),
            "dequantization": dequantization,
            "epilogue": epilogue_fields(kernel, task),
        }
        fields = {"loads": pixel_loads(tiling, task), "stores": stores, "schedule": schedule}
        blocks = schedule["clusters"] * self.cluster_size
        draft.launch(kernel, fields, blocks, work, cluster=self.cluster_size)


def _scheduled(tiling: Tiling, task: Task, info: DeviceInfo) -> tuple[Fields, Work]:
    kernel = tiling.kernel
    gemm, loads = pixel_gemm(kernel.general, task)
    each, promotes = epilogue.instructions(task), kernel.dtype is DType.E4M3
    storing = round_up(gemm.n, kernel.tile.n) * each / WARP
    stored = epilogue.l2_bytes(task, kernel.tile.m // (8 if kernel.tile.is_cooperative else 4))
    traffic = Traffic(loads.a, loads.b, stored, 0, storing, loads.dram_bytes)
    schedule = tiling.schedule(gemm, info)
    work = tiling.work(gemm, schedule, traffic, info)
    if promotes:
        sums = schedule["work_tiles"] * tiling.cluster_size * kernel.tile.m * kernel.tile.n
        busy = 1 if kernel.tile.is_cooperative else _BUSY_WHILE_PROMOTING
        work = work._replace(
            instructions=work.instructions + sums * schedule["iterations"] / WARP,
            macs_per_second=work.macs_per_second * busy,
        )
    return schedule, work


def _estimate(tiling: Tiling, task: Task, info: DeviceInfo) -> float:
    return _scheduled(tiling, task, info)[1].rank(info)


def _as_if_staged(task: Task) -> Task:
    shape = *task.x.shape[:-1], task.w.shape[-1]
    x = View(task.x.name, task.x.slot, task.problem.dtype, shape, packed_strides(shape))
    return replace(task, x=x, epilogue=epilogue.after_dequantizing(task.epilogue))


def _pieces(task: Task, max_bytes: int) -> Iterator[Task]:
    """Channels take 64-bit offsets, and no cut would bring the planes of an NCHW output closer."""
    y = task.y
    if y.has_adjacent_channels:
        yield from pieces(task, max_bytes)
        return
    for piece in pieces(replace(task, y=y.narrow(-1, 0, 1)), max_bytes):
        yield replace(piece, y=piece.y.restrided((*piece.y.shape[:-1], y.shape[-1]), y.strides))


def _packed(problem: Problem) -> Problem:
    packed = packing(problem.c, problem.k, problem.groups)
    return replace(problem, c=packed.groups * packed.padded, groups=packed.groups)


def _able(packed: Problem, arch: Arch) -> list[Int8Fp8GemmSpec]:
    wanted = mma.Iterator.STEM if packed.c == STEM_CHANNELS else mma.Iterator.OPTIMIZED
    kernels = int8_fp8_gemms(arch, packed.dtype, packed.rank)
    return [kernel for kernel in kernels if kernel.iterator is wanted and can_do(kernel, packed)]


def _without_unread_pixels(task: Task) -> Task:
    """A strided 1x1 filter, as in a ResNet's shortcuts, skips most of its input."""
    x, axes = task.x, list(task.problem.axes)
    for i, axis in enumerate(axes):
        if axis.taps == 1 and axis.pad == 0 and (axis.out - 1) * axis.stride < axis.size:
            x = x.narrow(i + 1, 0, axis.out, axis.stride)
            axes[i] = replace(axis, size=axis.out, stride=1)
    return replace(task, x=x, problem=replace(task.problem, axes=tuple(axes)))
