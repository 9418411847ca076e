"""Routes through the 2.x implicit-GEMM kernels, which can do any pass of any convolution."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from cutlass_conv.devices.base import DeviceInfo
from cutlass_conv.kernels.common.functor import Functor, functor_for, stage_epilogue, with_functor
from cutlass_conv.kernels.mma.custom import CustomSpec, custom_specs
from cutlass_conv.kernels.mma.launches import pixel_launch, wgrad_launch
from cutlass_conv.kernels.mma.spec import (
    ImplicitGemmSpec,
    Iterator,
    alignment,
    implicit_gemm_kernels,
)
from cutlass_conv.kernels.mma.work import GemmWork
from cutlass_conv.kernels.movement.launches import filter_sum_rank
from cutlass_conv.planning import planar, staging
from cutlass_conv.planning.bias import bias_partials
from cutlass_conv.planning.flattening import flattened, kernel_problem
from cutlass_conv.planning.grouping import STEM_CHANNELS, groups_per_tile
from cutlass_conv.planning.plan import Declined, Draft, Route, last_resort
from cutlass_conv.planning.request import AnyTask, Task
from cutlass_conv.planning.splitting import pieces, with_partials
from cutlass_conv.problem import DType, Pass, Problem, ceil_div, round_up
from cutlass_conv.values import derived

# The optimized iterators keep one mask bit per tap of a side, and some count a filter's bits, and
# the stem's input's, in 32 bits.
_MASK_BITS = 32
_FILTER_ELEMENTS = 2**20
_STEM_BYTES = 2**28
# Small groups share a tile of this width.
_PACKED_WIDTH = 32
# A split-K partition that is shorter than this does not repay its partial sums.
_FEWEST_ITERATIONS = 4
# With fewer filters for each channel of a depthwise layer, a tile is nearly all zeros, and reads X
# from L2 once for each tap. That is seldom worth a build, so only tuning may choose it.
_FEWEST_FILTERS = 8


def routes(task: AnyTask, info: DeviceInfo, names: Collection[str]) -> Iterable[GemmRoute]:
    if not isinstance(task, Task) or task.arithmetic:
        return []
    problem = kernel_problem(task)
    kernels = implicit_gemm_kernels(info.arch, problem.dtype, task.kind, problem.rank)
    able = [kernel for kernel in kernels if can_do(kernel, problem)]
    # Every pass then pads a stem's input alike, and can share the copy.
    stem = next((kernel for kernel in able if kernel.iterator is Iterator.STEM), None)
    # A bundle may lack the stem of a 3D layer, whose number of frames decides between two of them.
    spare = able if stem and task.problem.rank == 3 else []
    able = [stem] if stem else able
    for spec in (spec for name in names for spec in custom_specs(name)):
        is_for_task = (spec.kind, spec.dtype, spec.rank) == (task.kind, problem.dtype, problem.rank)
        able += [spec] * (is_for_task and spec.runs_on(info.arch) and can_do(spec, problem))
    all_waves = (1, 2, 4) if task.kind is Pass.WGRAD else (1,)
    is_sparse = problem.is_depthwise and problem.k_per_group < _FEWEST_FILTERS
    estimates = None if stem or problem.groups > 1 else _Estimates(task, info, able)
    return [
        GemmRoute(
            kernel,
            waves,
            is_automatic=not (is_sparse or isinstance(kernel, CustomSpec)),
            estimate=partial(estimates.of, kernel, waves) if estimates else None,
        )
        for kernel in able
        for waves in all_waves
    ] + [GemmRoute(kernel, 1, in_place_of=stem) for kernel in spare if kernel is not stem]


class _Estimates:
    """Of the routes of one dense task, as if it needed no copy and no cut."""

    def __init__(self, task: Task, info: DeviceInfo, able: list[ImplicitGemmSpec]) -> None:
        self._has_optimized = any(kernel.iterator is Iterator.OPTIMIZED for kernel in able)
        self._given, self._info = task, info

    @derived
    def _shared(self) -> tuple[Task, Functor | None, GemmWork]:
        task = staging.as_if_staged(self._given, alignment(self._given.problem.dtype))
        return task, functor_for(task.epilogue, task.output.dtype), GemmWork(task, self._info)

    def of(self, kernel: ImplicitGemmSpec, waves: int) -> float:
        if kernel.iterator is Iterator.ANALYTIC and self._has_optimized:
            return last_resort()
        (task, functor, work), info, tile = self._shared, self._info, kernel.tile
        problem, output = task.problem, task.output
        if task.kind is not Pass.WGRAD:
            phases = (
                math.prod([axis.stride for axis in problem.axes]) if task.kind is Pass.DGRAD else 1
            )
            extent = ceil_div(output.count // output.shape[-1], phases), output.shape[-1]
            depth = problem.taps * ceil_div(task.source.shape[-1], tile.k)
            return work.on(with_functor(kernel, functor), extent, phases, depth).rank(info)
        extent = task.y.shape[-1], problem.taps * task.x.shape[-1]
        splits = _splits(kernel, waves, math.prod(map(ceil_div, extent, tile)), problem, info)
        depth, w = round_up(ceil_div(problem.output_pixels, tile.k), splits), self._given.w
        own, partials = (
            work.on(kernel, extent, splits, depth),
            w.count * splits * w.dtype.accumulator.size,
        )
        own = own._replace(bytes=own.bytes + partials, l2_bytes=own.l2_bytes + partials)
        return own.rank(info) + filter_sum_rank(
            w.dtype, w.count, splits, w.has_adjacent_channels, info
        )


def _splits(
    kernel: ImplicitGemmSpec, waves: int, tiles: int, problem: Problem, info: DeviceInfo
) -> int:
    longest = problem.output_pixels // (kernel.tile.k * _FEWEST_ITERATIONS)
    return max(1, min(waves * info.sm_count // tiles, longest))


def can_do(kernel: ImplicitGemmSpec, problem: Problem) -> bool:
    rows, columns = problem.axes[-2:]
    if kernel.kind is Pass.DGRAD and kernel.rank == 2:
        is_dilated = rows.dilation > 1 or columns.dilation > 1
        if kernel.strided != (problem.is_strided and not is_dilated):
            return False
        if problem.is_strided and is_dilated:  # by phases, whose taps are not adjacent
            return kernel.iterator is Iterator.ANALYTIC
    if kernel.iterator is Iterator.STEM:
        window = (rows.reach + rows.pad) * columns.size * STEM_CHANNELS * problem.dtype.size
        filters = problem.k * problem.taps * STEM_CHANNELS * problem.dtype.size
        fits = max(2 * window * (kernel.rank == 2), filters) < _STEM_BYTES
        return problem.groups == 1 and problem.c <= STEM_CHANNELS and fits
    if kernel.iterator is Iterator.OPTIMIZED and kernel.kind is not Pass.WGRAD:
        is_small = problem.taps * problem.c_per_group < _FILTER_ELEMENTS
        return is_small and max(axis.taps for axis in problem.axes) <= _MASK_BITS
    return True


def joined_groups(c: int, k: int, groups: int, dtype: DType) -> int:
    """How many groups of `c` channels and `k` filters share a tile."""
    return groups_per_tile(c, k, groups, _PACKED_WIDTH, alignment(dtype))


@dataclass(frozen=True)
class GemmRoute(Route):
    kernel: ImplicitGemmSpec
    waves: int  # wgrad splits its reduction until each SM has about so many blocks
    in_place_of: ImplicitGemmSpec | None = None  # it declines unless that kernel cannot be had

    @property
    def settings(self) -> Mapping[str, int]:
        return {"waves": self.waves}

    def resized(self, task: Task, info: DeviceInfo) -> Route | None:
        return self if can_do(self.kernel, task.problem) else None

    def may_lose(self, task: Task) -> bool:
        return False

    def add(self, draft: Draft, task: Task) -> None:
        if self.in_place_of and (draft.prebuilt is None or self.in_place_of.name in draft.prebuilt):
            raise Declined(f"{self.in_place_of.name} is better")
        problem, groups = task.problem, task.problem.groups
        packed = joined_groups(problem.c_per_group, problem.k_per_group, groups, problem.dtype)
        add = self._add_wgrad if task.kind is Pass.WGRAD else self._add_pixels
        left_over = groups % packed
        add(draft, task.groups(0, groups - left_over), packed)
        if left_over:
            add(draft, task.groups(groups - left_over, left_over), left_over)

    @property
    def _x_align(self) -> int:
        is_stem = self.kernel.iterator is Iterator.STEM
        return STEM_CHANNELS if is_stem else alignment(self.kernel.dtype)

    def _padded(self, problem: Problem, packed: int) -> Problem:
        """The problem that the kernel sees. Only fprop can leave K ragged."""
        groups = problem.groups // packed
        k_align = 1 if self.kernel.kind is Pass.FPROP else alignment(problem.dtype)
        c, k = round_up(problem.c // groups, self._x_align), round_up(problem.k // groups, k_align)
        if (problem.c, problem.k, problem.groups) == (groups * c, groups * k, groups):
            return problem
        return replace(problem, c=groups * c, k=groups * k, groups=groups)

    def _add_pixels(self, draft: Draft, task: Task, packed: int) -> None:
        """fprop or dgrad."""
        problem, align = self._padded(task.problem, packed), self._x_align
        block = task.problem.c_per_group, task.problem.k_per_group
        task = staging.stage_source(draft, task, align, problem.groups)
        shape = (problem.groups, problem.k_per_group, problem.c_per_group)
        by_phases = task.kind is Pass.DGRAD and problem.is_strided and not self.kernel.strided
        flat_taps = self.kernel.has_flat_taps
        w = task.filter_of_width(shape[-1])
        w = staging.stage_filter(draft, w, align, shape, packed, flat_taps and not by_phases)
        if problem is not task.problem or w is not task.w:
            diagonal = block if packed > 1 else task.diagonal
            task = replace(task, problem=problem, w=w, diagonal=diagonal)
        kernel, task = stage_epilogue(draft, self.kernel, task)

        in_place = kernel.may_write_planes and not task.output.has_adjacent_channels
        in_place = in_place and task.epilogue.is_linear
        in_place = in_place and planar.can_write(task, kernel.rank, most_bytes(draft, kernel))
        with staging.staged_outputs(draft, task, in_place=in_place) as task:
            parts = [task]
            if by_phases:
                parts = [
                    replace(one, w=staging.stage_filter(draft, one.w, align, shape, 1, flat_taps))
                    for one in staging.stage_phases(draft, task, task.x.shape[-1])
                ]
            for part in parts:
                for piece in pieces(flattened(part, kernel.rank), most_bytes(draft, kernel)):
                    with staging.close_frames(draft, piece) as ready:
                        draft.launch(kernel, *pixel_launch(draft, kernel, ready))

    def _add_wgrad(self, draft: Draft, task: Task, packed: int) -> None:
        problem, tile = self._padded(task.problem, packed), self.kernel.tile
        groups, align = problem.groups, alignment(problem.dtype)
        x = staging.stage_activation(draft, task.x, self._x_align, groups)
        y = staging.stage_activation(draft, task.y, align, groups, flat_pixels=True)
        whole = task.with_activations(x, y)
        whole = whole if problem is task.problem else replace(whole, problem=problem)
        whole = flattened(whole, self.kernel.rank)
        parts = list(pieces(whole, draft.options.max_bytes))

        width = problem.taps * problem.c_per_group
        tiles = groups * ceil_div(problem.k_per_group, tile.m) * ceil_div(width, tile.n)
        # The iterator of dY counts the bits up to its first pixel in 32 bits.
        most = max(1, 2**28 // (tile.k * max(1, y.flat_stride(0, -2) or 1) * y.dtype.size) - 1)
        splits = min(most, _splits(self.kernel, self.waves, tiles, parts[0].problem, draft.info))
        shape = (len(parts) * splits, problem.k, *task.w.shape[1:-1], problem.c_per_group)
        partials = draft.temporary("partial sums", problem.dtype.accumulator, shape)
        pitch = problem.c_per_group if task.sums_x else problem.k_per_group
        bias = bias_partials(draft, task, shape[0], pitch, groups)
        for part in with_partials(parts, [splits] * len(parts), partials, bias):
            with staging.close_frames(draft, part) as ready:
                draft.launch(self.kernel, *wgrad_launch(self.kernel, ready, draft.info))
        staging.finish_filter(draft, partials, task.w, groups, packed)


def most_bytes(draft: Draft, kernel: ImplicitGemmSpec) -> int:
    """What one launch's activations must stay below."""
    is_stem = kernel.iterator is Iterator.STEM and kernel.rank == 2
    return min(draft.options.max_bytes, _STEM_BYTES) if is_stem else draft.options.max_bytes
