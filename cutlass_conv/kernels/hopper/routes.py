"""Routes through the sm_90a kernels, for dense convolutions that tensor maps can describe."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from cutlass_conv.devices.base import DeviceInfo
from cutlass_conv.kernels.common.functor import Functor, functor_for, stage_epilogue, with_functor
from cutlass_conv.kernels.hopper.gemms import (
    WgradTraffic,
    pixel_gemm,
    pixel_subtiles,
    wgrad_extent,
    wgrad_gemm,
)
from cutlass_conv.kernels.hopper.launches import (
    bias_sums,
    launch_pixels,
    launch_wgrad,
    stage_results,
)
from cutlass_conv.kernels.hopper.spec import SUBTILE_ROWS, HopperSpec, custom_specs, hopper_kernels
from cutlass_conv.kernels.hopper.tiling import Gemm, Tiling, Traffic
from cutlass_conv.kernels.movement.launches import filter_sum_rank
from cutlass_conv.planning import planar, staging
from cutlass_conv.planning.flattening import can_flatten, flattened, kernel_problem
from cutlass_conv.planning.grouping import STEM_CHANNELS
from cutlass_conv.planning.plan import Declined, Draft, Route
from cutlass_conv.planning.request import AnyTask, Task
from cutlass_conv.planning.splitting import phases, pieces, with_partials
from cutlass_conv.planning.views import View, packed_strides
from cutlass_conv.problem import Pass, ceil_div, round_up
from cutlass_conv.values import derived

# A split-K partition that is shorter than this does not repay its partial sums.
_FEWEST_ITERATIONS = 2
# Summing transposed partials writes the filter an element at a time, which suits small ones only.
_MOST_TRANSPOSED = 2**18
# The largest portable cluster. One must lie within a group of SMs, of which an H100 has up to 18.
_MOST_SPLITS, _GROUP_SMS = 8, 18
# Planes are read in place if they fill this much of their subtiles.
_FEWEST_PLANAR_ROWS = 0.75
_FULL = 0.93  # of the SMs


def routes(task: AnyTask, info: DeviceInfo, names: Collection[str]) -> Iterator[Route]:
    """A route may still decline, once it has seen the views that it would have to describe."""
    if not isinstance(task, Task) or task.arithmetic or task.diagonal:
        return
    problem = kernel_problem(task)
    if problem.groups > 1 or problem.c <= STEM_CHANNELS:
        return
    custom = (spec for name in names for spec in custom_specs(name) if spec.runs_on(info.arch))
    listed = hopper_kernels(info.arch, problem.dtype, task.kind, problem.rank)
    wanted = task.kind, problem.dtype, problem.rank
    others = (
        one for one in custom if (one.kind, one.dtype, one.rank) == wanted and one not in listed
    )
    estimates, offered = (
        _Estimates(task, info),
        _wgrad_routes if task.kind is Pass.WGRAD else _pixel_routes,
    )
    for i, kernel in enumerate((*listed, *dict.fromkeys(others))):
        for size in (1, 2)[: info.sm_count]:
            yield from offered(Tiling(kernel, size), estimates, i < len(listed))


def _pixel_routes(tiling: Tiling, estimates: _Estimates, is_listed: bool) -> Iterator[Route]:
    kernel, size, _ = tiling
    yield PixelRoute(
        kernel, size, is_automatic=is_listed, estimate=partial(estimates.pixels, tiling)
    )
    for splits in split_counts(kernel, estimates.task, estimates.info) if size == 1 else ():
        estimate = partial(estimates.pixels, Tiling(kernel, splits, True))
        yield SplitRoute(kernel, splits, is_automatic=is_listed, estimate=estimate)


def _wgrad_routes(tiling: Tiling, estimates: _Estimates, is_listed: bool) -> Iterator[Route]:
    (kernel, size, _), task, info = tiling, estimates.task, estimates.info
    m, n = estimates.wgrad_extent
    tiles = math.prod(tiling.grid(m, n)), math.prod(tiling.grid(n, m))
    is_transposed = tiles[1] < tiles[0] and task.w.count <= _MOST_TRANSPOSED
    iterations, fewer = ceil_div(task.problem.output_pixels, SUBTILE_ROWS), 0
    for waves in (1, 2, 3):
        count = _partitions(waves * (info.sm_count // size), tiles[is_transposed], iterations)
        # More waves can only help where the last ones left SMs idle.
        is_useful = (
            count > fewer
            and fewer * tiles[is_transposed] * size < _FULL * (waves - 1) * info.sm_count
        )
        estimate, fewer = partial(estimates.wgrad, tiling, count, is_transposed), count
        is_automatic = is_listed and (is_useful or waves == 1)
        yield WgradRoute(
            kernel, size, is_transposed, waves, is_automatic=is_automatic, estimate=estimate
        )
    splits = _wgrad_splits(kernel, task, info)
    if splits == 1 or size == 1:
        estimate = partial(
            estimates.wgrad, Tiling(kernel, splits, True) if splits > 1 else tiling, 0, False
        )
        is_automatic = is_listed and _needs_no_padding(task.w)
        yield DirectWgradRoute(kernel, size, splits, is_automatic=is_automatic, estimate=estimate)


def _needs_no_padding(w: View) -> bool:
    return not (w.shape[-1] % w.dtype.vector or w.shape[0] % w.dtype.vector)


class _Estimates:
    """Of one task's routes, as if it needed no copy and no cut."""

    def __init__(self, task: Task, info: DeviceInfo) -> None:
        self.task, self.info = task, info
        self._gemms: list[tuple[Gemm, Traffic]] = []

    @derived
    def _staged(self) -> Task:
        return staging.as_if_staged(self.task, self.task.problem.dtype.vector)

    @derived
    def _functor(self) -> Functor | None:
        return functor_for(self.task.epilogue, self.task.output.dtype)

    @derived
    def wgrad_extent(self) -> tuple[int, int]:
        return wgrad_extent(self.task, False)

    @derived
    def _wgrad(self) -> WgradTraffic:
        return WgradTraffic(self._staged)

    def pixels(self, tiling: Tiling) -> float:
        task = self._staged
        if self._functor:
            tiling = Tiling(with_functor(tiling.kernel, self._functor), *tiling[1:])
        if not self._gemms:  # they are the same for every tile
            parts = phases(task) if task.kind is Pass.DGRAD and task.problem.is_strided else [task]
            self._gemms = [pixel_gemm(tiling.kernel, part) for part in parts]
        return sum([tiling.rank(gemm, traffic, self.info) for gemm, traffic in self._gemms])

    def wgrad(self, tiling: Tiling, partials: int, is_transposed: bool) -> float:
        w, gemm = self.task.w, wgrad_gemm(self._staged, tiling, partials, is_transposed)
        rank = tiling.rank(gemm, self._wgrad.of(gemm, partials, is_transposed), self.info)
        is_in_order = w.has_adjacent_channels and not is_transposed
        return rank + (
            partials and filter_sum_rank(w.dtype, w.count, partials, is_in_order, self.info)
        )


def _partitions(clusters: int, tiles: int, iterations: int) -> int:
    """Of wgrad's sums, so that so many clusters each have about one tile, and none is empty."""
    most = max(1, min(clusters // tiles, iterations // _FEWEST_ITERATIONS))
    return ceil_div(iterations, ceil_div(iterations, most))


def split_counts(kernel: HopperSpec, task: Task, info: DeviceInfo) -> list[int]:
    """Into how many equal parts the sums could be split, with a block for each on an idle SM."""
    has_phases = task.kind is Pass.DGRAD and task.problem.is_strided
    if not kernel.may_split or has_phases or task.shortcut:
        return []
    width = task.output.shape[-1]
    tiles = math.prod(Tiling(kernel, 1).grid(task.output.count // width, width))
    iterations = task.problem.taps * ceil_div(task.source.shape[-1], kernel.depth)
    return [n for n in _fitting_splits(tiles, iterations, info) if not iterations % n]


def _wgrad_splits(kernel: HopperSpec, task: Task, info: DeviceInfo) -> int:
    """The most parts, which need not be equal, with none of them empty."""
    tiles = math.prod(Tiling(kernel, 1).grid(*wgrad_extent(task, False)))
    iterations = ceil_div(task.problem.output_pixels, SUBTILE_ROWS)
    most = max(_fitting_splits(tiles, iterations, info) * kernel.may_split, default=1)
    return ceil_div(iterations, ceil_div(iterations, most))


def _fitting_splits(tiles: int, iterations: int, info: DeviceInfo) -> list[int]:
    if 2 * tiles > info.sm_count:
        return []
    groups, rest = divmod(info.sm_count, _GROUP_SMS)
    counts = range(2, min(_MOST_SPLITS, iterations // _FEWEST_ITERATIONS) + 1)
    return [n for n in counts if tiles <= groups * (_GROUP_SMS // n) + rest // n]


def _reads_planes(draft: Draft, kernel: HopperSpec, task: Task, *views: View) -> bool:
    """Whether these operands of a pointwise layer are planar, and can be read as they are."""
    is_pointwise = all(axis.is_pointwise for axis in task.problem.axes)
    if not (kernel.may_read_planes and is_pointwise and all(map(planar.as_planes, views))):
        return False
    rows = pixel_subtiles(views[0]) * SUBTILE_ROWS
    return (
        task.problem.output_pixels >= _FEWEST_PLANAR_ROWS * rows
        and all(planar.has_small_images(view, draft.options.max_bytes) for view in views)
        and can_flatten(task, kernel.rank)
    )


@dataclass(frozen=True)
class PixelRoute(Route):
    """fprop or dgrad."""

    kernel: HopperSpec
    cluster_size: int

    @property
    def settings(self) -> Mapping[str, int]:
        return {"cluster_size": self.cluster_size}

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.kernel, self.cluster_size)

    def resized(self, task: Task, info: DeviceInfo) -> Route | None:
        return self

    def may_lose(self, task: Task) -> bool:
        """The 2.x kernels have narrower tiles, write any channels, and need no phases."""
        has_phases = task.kind is Pass.DGRAD and task.problem.is_strided
        c, k, half = task.problem.c, task.problem.k, SUBTILE_ROWS // 2
        is_narrow = min(c, k) < half if task.kind is Pass.WGRAD else task.output.shape[-1] <= half
        return is_narrow or task.output.is_ragged or has_phases

    def add(self, draft: Draft, task: Task) -> None:
        problem, align = task.problem, task.problem.dtype.vector
        # Images are then padded to subtiles, which only the threads' own stores can leave out.
        if not (
            task.epilogue.is_linear
            and not task.shortcut
            and task.output.flat_stride(1, -2) == 1
            and _reads_planes(draft, self.kernel, task, task.source)
            and planar.can_write(task, self.kernel.rank, draft.options.max_bytes)
        ):
            task = staging.stage_source(draft, task, align)
        shape = (1, problem.k, round_up(problem.c, align))
        w = task.filter_of_width(shape[-1])
        if (w := staging.stage_filter(draft, w, align, shape, flat_taps=False)) is not task.w:
            task = replace(task, w=w)
        kernel, task = stage_epilogue(draft, self.kernel, task, align)

        with stage_results(draft, kernel, task) as task:
            parts = [task]
            if task.kind is Pass.DGRAD and problem.is_strided:
                parts = staging.stage_phases(draft, task, problem.c)
            for part in parts:
                for piece in pieces(flattened(part, kernel.rank), draft.options.max_bytes):
                    launch_pixels(draft, Tiling(kernel, *self.tiling[1:]), piece)


class SplitRoute(PixelRoute):
    """Split-K: the blocks of a cluster each take a part of one tile's sum."""

    @property
    def settings(self) -> Mapping[str, int]:
        return {"splits": self.cluster_size}

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.kernel, self.cluster_size, splits_sum=True)

    def resized(self, task: Task, info: DeviceInfo) -> Route | None:
        return self if self.cluster_size in split_counts(self.kernel, task, info) else None


def _wgrad_pieces(draft: Draft, kernel: HopperSpec, task: Task) -> list[Task]:
    x, y, align = task.x, task.y, task.problem.dtype.vector
    if x.shape[-1] % align or y.shape[-1] % align or not _reads_planes(draft, kernel, task, x, y):
        x, y = (staging.stage_activation(draft, view, align) for view in (x, y))
    return list(
        pieces(flattened(task.with_activations(x, y), kernel.rank), draft.options.max_bytes)
    )


@dataclass(frozen=True)
class DirectWgradRoute(PixelRoute):
    """wgrad in one launch, which stores the filter itself. Any split-K is inside a cluster."""

    splits: int

    @property
    def settings(self) -> Mapping[str, int]:
        return {**super().settings, "splits": self.splits}

    def resized(self, task: Task, info: DeviceInfo) -> Route | None:
        splits = _wgrad_splits(self.kernel, task, info)
        if splits == self.splits:
            return self
        return DirectWgradRoute(self.kernel, 1, splits) if self.cluster_size == 1 else None

    def add(self, draft: Draft, task: Task) -> None:
        w, limit = task.w, draft.options.max_bytes
        if not _needs_no_padding(w):
            raise Declined("the kernel would store the padding too")
        part, *others = _wgrad_pieces(draft, self.kernel, task)
        if others or part.w.flat_stride(1, -2) is None or w.span >= limit:
            raise Declined("one launch cannot store all of the filter")
        tiling = Tiling(self.kernel, self.splits, True) if self.splits > 1 else self.tiling
        bias = bias_sums(draft, tiling, task, self.splits)
        launch_wgrad(
            draft, tiling, replace(part, bias_gradient=bias) if part.bias_gradient else part
        )


@dataclass(frozen=True)
class WgradRoute(PixelRoute):
    """wgrad into partial sums, which a second launch adds up."""

    is_transposed: bool  # X takes the tile's rows and dY its columns
    waves: int  # the reduction is split until each SM has about so many tiles

    @property
    def settings(self) -> Mapping[str, int]:
        return {**super().settings, "is_transposed": self.is_transposed, "waves": self.waves}

    def add(self, draft: Draft, task: Task) -> None:
        problem, parts = task.problem, _wgrad_pieces(draft, self.kernel, task)
        splits = self._splits(parts[0], draft.info)

        k, c = parts[0].y.shape[-1], parts[0].x.shape[-1]
        matrix = (problem.taps * c, k) if self.is_transposed else (k, problem.taps * c)
        shape = (len(parts) * splits, *matrix)
        partials = draft.temporary("partial sums", problem.dtype.accumulator, shape)
        bias = bias_sums(draft, self.tiling, task, shape[0], self.is_transposed)
        for part in with_partials(parts, [splits] * len(parts), partials, bias):
            launch_wgrad(draft, self.tiling, part, self.is_transposed)
        draft.sum(self._as_filters(partials, task.w, k, c), task.w)

    def _splits(self, task: Task, info: DeviceInfo) -> int:
        tiles = math.prod(self.tiling.grid(*wgrad_extent(task, self.is_transposed)))
        clusters = self.waves * (info.sm_count // self.cluster_size)
        return _partitions(clusters, tiles, pixel_subtiles(task.y))

    def _as_filters(self, partials: View, w: View, k: int, c: int) -> View:
        """Each partition as a filter, less the padding that made its channels `k` and `c`."""
        row, *rest = packed_strides((k, *w.shape[1:-1], c))
        strides = (1, *(stride * k for stride in rest)) if self.is_transposed else (row, *rest)
        return partials.restrided((partials.shape[0], *w.shape), (partials.strides[0], *strides))
