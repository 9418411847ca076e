"""A task as the GEMM of a Hopper kernel, and the bytes that this moves. Launches and estimates
share it."""

from __future__ import annotations

from cutlass_conv.generator.arch import WARP
from cutlass_conv.kernels.hopper.spec import ROW_BYTES, SUBTILE_ROWS, HopperSpec
from cutlass_conv.kernels.hopper.tensor_maps import Window
from cutlass_conv.kernels.hopper.tiling import Gemm, Tiling, Traffic, epilogue_traffic
from cutlass_conv.planning.cost import (
    SECTOR_BYTES,
    pixel_bytes,
    planar_bytes,
    touched_bytes,
)
from cutlass_conv.planning.request import Task
from cutlass_conv.planning.views import View
from cutlass_conv.problem import DType, Pass, ceil_div, round_up

# Instructions to store a sum of wgrad, rounded from the machine code: in fp32, and in the filter.
_WGRAD_STORE, _FILTER_STORE = 2, 5


def pixel_subtiles(view: View) -> int:
    """How many subtiles cover a view's pixels. No subtile of a planar one spans two images."""
    images = 1 if view.has_adjacent_channels else view.shape[0]
    return images * ceil_div(view.count // view.shape[-1] // images, SUBTILE_ROWS)


def window_of(task: Task) -> Window:
    """Of fprop, or of a unit-stride dgrad."""
    axes = task.problem.axes
    return Window.over(axes if task.kind is Pass.FPROP else tuple([a.reversed() for a in axes]))


def shortcut_filter(kernel: HopperSpec, w: View) -> View:
    w = w.split(-1, 1).split(-1, 1)
    return w.split(-1, 1) if kernel.rank == 3 else w


def pixel_gemm(kernel: HopperSpec, task: Task) -> tuple[Gemm, Traffic]:
    return pixel_extent(kernel, task), pixel_traffic(kernel, task)


def pixel_extent(kernel: HopperSpec, task: Task) -> Gemm:
    problem, output, source = task.problem, task.output, task.source
    gemm = Gemm(output.count // output.shape[-1], output.shape[-1], problem.taps, source.shape[-1])
    if not source.has_adjacent_channels:
        each = pixel_subtiles(source) // problem.n
        gemm = gemm._replace(
            m=problem.n * each * SUBTILE_ROWS, is_planar=True, subtiles_per_image=each
        )
    if task.shortcut:
        gemm = gemm._replace(shortcut_chunks=ceil_div(task.shortcut.w.shape[1], kernel.depth))
    return gemm


def pixel_traffic(kernel: HopperSpec, task: Task) -> Traffic:
    a = _source_bytes(task.source, window_of(task))
    b = task.w.count // task.w.shape[-1] * pixel_bytes(task.w, ROW_BYTES)
    if shortcut := task.shortcut:
        a += _source_bytes(shortcut.x, Window.pointwise(shortcut.x))
        b += shortcut.w.shape[0] * pixel_bytes(shortcut.w, ROW_BYTES)
    return Traffic(a, b, *epilogue_traffic(kernel, task)[2:])


def wgrad_extent(task: Task, is_transposed: bool) -> tuple[int, int]:
    """M and N of wgrad's GEMM: K by taps x C, or the reverse. Each tap takes whole subtiles."""
    k, c = round_up(task.y.shape[-1], SUBTILE_ROWS), round_up(task.x.shape[-1], SUBTILE_ROWS)
    return (task.problem.taps * c, k) if is_transposed else (k, task.problem.taps * c)


def wgrad_gemm(task: Task, tiling: Tiling, partials: int, is_transposed: bool) -> Gemm:
    """With so many matrices of partial sums, or with none if the kernel stores the filter."""
    subtiles, is_planar = pixel_subtiles(task.y), not task.y.has_adjacent_channels
    partitions, splits = partials or 1, tiling.cluster_size if tiling.splits_sum else 1
    depth = round_up(ceil_div(subtiles, partitions), splits)
    each = subtiles // task.problem.n if is_planar else 1
    return Gemm(
        *wgrad_extent(task, is_transposed), depth, SUBTILE_ROWS, partitions, is_planar, each
    )


class WgradTraffic:
    """That of one task's GEMMs. Its `w` is the filter or else the partial sums."""

    def __init__(self, task: Task) -> None:
        w, y = task.w, task.y
        self._sources = (
            _source_bytes(y, Window.pointwise(y)),
            _source_bytes(task.x, Window.over(task.problem.axes)),
        )
        self._read = touched_bytes(task) - w.count * w.dtype.size
        self._filter, self._size = y.shape[-1] * task.problem.taps * task.x.shape[-1], y.dtype.size
        # Four lanes store 8 adjacent channels.
        self._stored = self._filter * SECTOR_BYTES // (8 if w.is_aligned(2) else 1)
        dy = task.x if task.sums_x else y
        self._summed = dy.count * dy.dtype.size * bool(task.bias_gradient)

    def of(self, gemm: Gemm, partials: int, is_transposed: bool) -> Traffic:
        written = self._filter * (partials * DType.F32.size or self._size)
        a, b = self._sources[::-1] if is_transposed else self._sources
        stored, each = (written, _WGRAD_STORE) if partials else (self._stored, _FILTER_STORE)
        summed = self._summed / (gemm.m * gemm.partitions)
        return Traffic(a, b, stored, summed, gemm.n * each / WARP, self._read + written)


def _source_bytes(view: View, window: Window) -> float:
    """What L2 gives for all the taps of a window."""
    if not view.has_adjacent_channels:
        return planar_bytes(view, SUBTILE_ROWS)
    return view.shape[0] * window.reads * pixel_bytes(view, ROW_BYTES)
