"""One launch of a Hopper kernel."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager

from cutlass_conv.devices.base import Buffer
from cutlass_conv.generator.arch import WARP
from cutlass_conv.kernels.common.arguments import three_axes, written_tensor
from cutlass_conv.kernels.common.functor import (
    EpilogueSpec,
    epilogue_fields,
    norm_input,
    whole_operands,
)
from cutlass_conv.kernels.common.moments import Claim, claim_for_tiles
from cutlass_conv.kernels.hopper.spec import ROW_BYTES, SUBTILE_ROWS
from cutlass_conv.kernels.hopper.tensor_maps import Window, filter_map, im2col_map, tiled_map
from cutlass_conv.kernels.hopper.tiling import Gemm, Tiling, Traffic, epilogue_traffic
from cutlass_conv.planning.cost import SECTOR_BYTES, pixel_bytes, planar_bytes, unpadded_share
from cutlass_conv.planning.plan import Declined, Draft, Fields, Mapped
from cutlass_conv.planning.planar import as_planes, can_write
from cutlass_conv.planning.request import Task
from cutlass_conv.planning.staging import staged_outputs
from cutlass_conv.planning.views import View
from cutlass_conv.problem import Axis, DType, Pass, ceil_div, round_up

# Instructions for each sum of wgrad, rounded from the machine code: to partial sums, and the filter.
_WGRAD_STORE, _FILTER_STORE = 2, 5


def wgrad_extent(task: Task, is_transposed: bool) -> tuple[int, int]:
    """M and N of wgrad's GEMM: K by taps x C, or the reverse. Each tap takes whole subtiles."""
    k, c = (ceil_div(view.shape[-1], SUBTILE_ROWS) * SUBTILE_ROWS for view in (task.y, task.x))
    return (task.problem.taps * c, k) if is_transposed else (k, task.problem.taps * c)


def bias_partials(
    draft: Draft, tiling: Tiling, task: Task, partitions: int, is_transposed: bool = False
) -> View | None:
    """As `BiasPartials` describes them."""
    rows, columns = tiling.grid(*wgrad_extent(task, is_transposed))
    tiles = rows * tiling.tiles_in_cluster if is_transposed else columns
    partials = draft.bias_partials(task, partitions * tiles, task.y.shape[-1])
    return partials and partials.split(0, partitions)


def pixel_subtiles(view: View) -> int:
    """How many subtiles cover a view's pixels. No subtile of a planar one spans two images."""
    images = 1 if view.has_adjacent_channels else view.shape[0]
    return images * ceil_div(view.count // view.shape[-1] // images, SUBTILE_ROWS)


def launch_pixels(draft: Draft, tiling: Tiling, task: Task) -> None:
    """fprop, or a unit-stride dgrad."""
    kernel, problem, output, source = tiling.kernel, task.problem, task.output, task.source
    is_fprop = task.kind is Pass.FPROP
    window = Window(tuple(axis if is_fprop else axis.reversed() for axis in problem.axes))
    frames, rows, columns = three_axes(window.axes)
    gemm = Gemm(output.count // output.shape[-1], output.shape[-1], problem.taps, source.shape[-1])
    pixels = {"columns": columns.out, "rows": rows.out, "frames": frames.out, "width": columns.out}
    if not source.has_adjacent_channels:
        each = pixel_subtiles(source) // problem.n
        gemm = gemm._replace(
            m=problem.n * each * SUBTILE_ROWS, is_planar=True, subtiles_per_image=each
        )
        pixels |= {"columns": each * SUBTILE_ROWS, "rows": 1, "width": rows.out * columns.out}

    def taps(axis: Axis) -> Fields:
        first, step = (0, axis.dilation) if is_fprop else (axis.reach - 1, -axis.dilation)
        return {"count": axis.taps, "first_offset": first, "step": step}

    def subtiles(view: View, buffer: Buffer) -> Mapped:
        return im2col_map(view, buffer, output.dtype, Window.pointwise(output), SUBTILE_ROWS)

    loads = {
        "a": _source_map(tiling, source, window, kernel.tile.m),
        "b": filter_map(task.w, kernel.dtype),
        "shortcut": None,
        "traversal": window.traversal,
        "taps_w": taps(columns),
        "taps_h": taps(rows),
        "taps_d": taps(frames),
    }
    claim = claim_for_tiles(draft, task, gemm.m // problem.n, SUBTILE_ROWS)
    stores = store_fields(kernel, task, {**pixels, "images": problem.n}, subtiles, claim.fields)
    if gemm.is_planar:  # each image is one row
        stores = {**stores, "planar": {**stores["planar"], "w": output.pixel_stride}}
    tile_rows = tiling.grid(gemm.m, gemm.n)[0] * tiling.tiles_in_cluster
    traffic = epilogue_traffic(kernel, task, tile_rows * kernel.tile.m)._replace(
        a=_source_bytes(source, window),
        b=task.w.count // task.w.shape[-1] * pixel_bytes(task.w, ROW_BYTES),
    )
    if task.shortcut:
        x, (k, c) = task.shortcut.x, task.shortcut.w.shape
        w = task.shortcut.w.split(-1, 1).split(-1, 1)
        w, pointwise = w.split(-1, 1) if kernel.rank == 3 else w, Window.pointwise(x)
        gemm = gemm._replace(shortcut_chunks=ceil_div(c, kernel.depth))
        maps = _source_map(tiling, x, pointwise, kernel.tile.m), filter_map(w, kernel.dtype)
        loads["shortcut"] = {"a": maps[0], "b": maps[1], "chunks": gemm.shortcut_chunks}
        a, b = traffic.a + _source_bytes(x, pointwise), traffic.b + k * pixel_bytes(w, ROW_BYTES)
        traffic = traffic._replace(a=a, b=b)
    _launch(draft, tiling, task, {"loads": loads, "stores": stores}, gemm, traffic, claim)


def stage_results(draft: Draft, kernel: EpilogueSpec, task: Task) -> AbstractContextManager[Task]:
    """`task` with outputs for `store_fields`. Only the general epilogue can write planar ones."""
    is_general = kernel.functor is None
    in_place = is_general and can_write(task, kernel.rank, draft.options.max_bytes)
    return staged_outputs(draft, task, task.problem.dtype.vector, in_place)


def store_fields(
    kernel: EpilogueSpec,
    task: Task,
    pixels: Fields,
    subtiles: Callable[[View, Buffer], Mapped],
    slots: Fields | None = None,
) -> Fields:
    """Those of `PixelStores`. Threads write an output that TMA cannot."""
    output, others = task.output, whole_operands(kernel, task.epilogue)
    if last := norm_input(task):
        others.remove(last)
    is_planar = not output.is_aligned(output.dtype.vector)
    maps = [] if is_planar else [subtiles(view, view.written()) for view in task.outputs]
    return {
        "outputs": [*maps, None, None][:2],
        "wholes": [v and subtiles(v, v.read()) for v in (*[*others, None, None][:2], last)],
        "pixels": pixels,
        "channels": task.problem.k if task.kind is Pass.FPROP else task.problem.c,
        "planar": written_tensor(output) if is_planar else None,
        "channel_stride": output.strides[-1],
        "epilogue": epilogue_fields(kernel, task, slots),
    }


def launch_wgrad(draft: Draft, tiling: Tiling, task: Task, is_transposed: bool = False) -> None:
    """`task.w` is the filter, or else an fp32 matrix for each split-K partition."""
    problem, w, bias = task.problem, task.w, task.bias_gradient
    a, b = (task.y, Window.pointwise(task.y)), (task.x, Window(problem.axes))
    if is_transposed:
        a, b = b, a
    maps = [_source_map(tiling, *side, SUBTILE_ROWS) for side in (a, b)]
    stores: Fields = {"partials": None, "pitch": 0, "partition_stride": 0, "filter": None}
    if w.dtype is DType.F32:
        partitions, written = w.shape[0], w.span
        matrices = {"partials": w.written(), "pitch": w.shape[2], "partition_stride": w.strides[0]}
        stores = {**stores, **matrices}
    else:
        # Four lanes store 8 adjacent channels.
        partitions, is_paired = 1, w.is_aligned(2)
        written = w.count * SECTOR_BYTES // (8 if is_paired else 1)
        strides = {"k": w.strides[0], "tap": w.flat_stride(1, -2), "c": w.strides[-1]}
        stores = {**stores, "filter": {"data": w.written(), **strides, "is_paired": is_paired}}
    fields = {
        "loads": {"a": maps[0], "b": maps[1], "rows": _side(*a), "columns": _side(*b)},
        "stores": {
            **stores,
            "bias": bias
            and {"data": bias.written(), "is_along_columns": is_transposed, "tiles": bias.shape[1]},
        },
    }
    subtiles, is_planar = pixel_subtiles(task.y), not task.y.has_adjacent_channels
    m, n = wgrad_extent(task, is_transposed)
    each = subtiles // problem.n if is_planar else 1
    depth = round_up(ceil_div(subtiles, partitions), tiling.cluster_size // tiling.tiles_in_cluster)
    gemm = Gemm(m, n, depth, SUBTILE_ROWS, partitions, is_planar, each)
    issued = partitions * m * n * (_WGRAD_STORE if w.dtype is DType.F32 else _FILTER_STORE) / WARP
    read_again = task.y.count * task.y.dtype.size * bool(bias)
    traffic = Traffic(_source_bytes(*a), _source_bytes(*b), written, read_again, issued)
    _launch(draft, tiling, task, fields, gemm, traffic, Claim())


def _source_map(tiling: Tiling, view: View, window: Window, pixels: int) -> Mapped:
    if view.has_adjacent_channels:
        return im2col_map(view, view.read(), tiling.kernel.dtype, window, pixels)
    if (planes := as_planes(view)) is None:
        raise Declined(f"a piece of {view.name} is not made of aligned planes")
    return tiled_map(planes, view.read(), SUBTILE_ROWS, 1)


def _source_bytes(view: View, window: Window) -> float:
    """What L2 gives for all the taps of a window."""
    if not view.has_adjacent_channels:
        return planar_bytes(view, SUBTILE_ROWS)
    reads = view.shape[0] * math.prod(axis.out * axis.taps for axis in window.axes)
    return reads * unpadded_share(window.axes) * pixel_bytes(view, ROW_BYTES)


def _side(view: View, window: Window) -> Fields:
    d, h, w = three_axes(window.axes)
    return {
        "traversal": window.traversal,
        "channels": view.shape[-1],
        "taps": d.taps * h.taps * w.taps,
        "subtiles_per_tap": ceil_div(view.shape[-1], SUBTILE_ROWS),
        "taps_w": w.taps,
        "taps_h": h.taps,
        "dilation_w": w.dilation,
        "dilation_h": h.dilation,
        "dilation_d": d.dilation,
    }


def _launch(
    draft: Draft,
    tiling: Tiling,
    task: Task,
    fields: Fields,
    gemm: Gemm,
    traffic: Traffic,
    claim: Claim,
) -> None:
    schedule, size = tiling.schedule(gemm, draft.info), tiling.cluster_size
    work = claim.added_to(tiling.work(gemm, schedule, traffic, task, draft.info))
    blocks = schedule["clusters"] * size
    draft.launch(tiling.kernel, {**fields, "schedule": schedule}, blocks, work, cluster=size)
