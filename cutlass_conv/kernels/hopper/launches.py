"""One launch of a Hopper kernel."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

from cutlass_conv.devices.base import Buffer
from cutlass_conv.kernels.common.arguments import three_axes, written_tensor
from cutlass_conv.kernels.common.functor import (
    EpilogueSpec,
    epilogue_fields,
    norm_input,
    whole_operands,
)
from cutlass_conv.kernels.common.moments import Claim, claim_for_tiles
from cutlass_conv.kernels.hopper.gemms import (
    WgradTraffic,
    pixel_extent,
    pixel_traffic,
    shortcut_filter,
    wgrad_extent,
    wgrad_gemm,
    window_of,
)
from cutlass_conv.kernels.hopper.spec import SUBTILE_ROWS
from cutlass_conv.kernels.hopper.tensor_maps import Window, filter_map, im2col_map, tiled_map
from cutlass_conv.kernels.hopper.tiling import Gemm, Tiling, Traffic
from cutlass_conv.planning.bias import bias_partials
from cutlass_conv.planning.cost import Work
from cutlass_conv.planning.plan import Declined, Draft, Fields, Mapped
from cutlass_conv.planning.planar import as_planes, can_write
from cutlass_conv.planning.request import Task
from cutlass_conv.planning.staging import staged_outputs
from cutlass_conv.planning.views import View
from cutlass_conv.problem import Axis, DType, Pass, ceil_div, round_up


def bias_sums(
    draft: Draft, tiling: Tiling, task: Task, partitions: int, is_transposed: bool = False
) -> View | None:
    """As `BiasPartials` describes them."""
    rows, columns = tiling.grid(*wgrad_extent(task, is_transposed))
    tiles = rows * tiling.tiles_in_cluster if is_transposed != task.sums_x else columns
    dy, step = (task.x, SUBTILE_ROWS) if task.sums_x else (task.y, task.y.dtype.vector)
    pitch = round_up(dy.shape[-1], step)
    partials = bias_partials(draft, task, partitions * tiles, pitch)
    return partials and partials.split(0, partitions)


def launch_pixels(draft: Draft, tiling: Tiling, task: Task) -> None:
    """fprop, or a unit-stride dgrad."""
    kernel, problem, output = tiling.kernel, task.problem, task.output
    gemm = pixel_extent(kernel, task)
    frames, rows, columns = three_axes(window_of(task).axes)
    pixels = {"columns": columns.out, "rows": rows.out, "frames": frames.out, "width": columns.out}
    if gemm.is_planar:
        pixels |= {"columns": gemm.m // problem.n, "rows": 1, "width": rows.out * columns.out}

    def subtiles(view: View, buffer: Buffer) -> Mapped:
        return im2col_map(view, buffer, output.dtype, Window.pointwise(output), SUBTILE_ROWS)

    claim = claim_for_tiles(draft, task, gemm.m // problem.n, SUBTILE_ROWS)
    stores = store_fields(kernel, task, {**pixels, "images": problem.n}, subtiles, claim.fields)
    if gemm.is_planar:  # each image is one row
        stores = {**stores, "planar": {**stores["planar"], "w": output.pixel_stride}}
    fields = {"loads": pixel_loads(tiling, task), "stores": stores}
    _launch(draft, tiling, fields, gemm, lambda: pixel_traffic(kernel, task), claim)


def pixel_loads(tiling: Tiling, task: Task) -> Fields:
    """Those of `PixelLoads`."""
    kernel, source, window = tiling.kernel, task.source, window_of(task)
    (frames, rows, columns), is_fprop = three_axes(window.axes), task.kind is Pass.FPROP

    def taps(axis: Axis) -> Fields:
        first, step = (0, axis.dilation) if is_fprop else (axis.reach - 1, -axis.dilation)
        return {"count": axis.taps, "first_offset": first, "step": step}

    loads = {
        "a": _source_map(tiling, source, window, kernel.tile.m),
        "b": filter_map(task.w, kernel.dtype),
        "shortcut": None,
        "traversal": window.traversal,
        "taps_w": taps(columns),
        "taps_h": taps(rows),
        "taps_d": taps(frames),
    }
    if task.shortcut:
        x, w = task.shortcut.x, shortcut_filter(kernel, task.shortcut.w)
        a, b = (
            _source_map(tiling, x, Window.pointwise(x), kernel.tile.m),
            filter_map(w, kernel.dtype),
        )
        loads["shortcut"] = {"a": a, "b": b, "chunks": ceil_div(w.shape[-1], kernel.depth)}
    return loads


def stage_results(draft: Draft, kernel: EpilogueSpec, task: Task) -> AbstractContextManager[Task]:
    """`task` with outputs for `store_fields`. Only the general epilogue can write planar ones."""
    align = task.problem.dtype.vector
    is_planar = kernel.functor is None and not task.output.is_aligned(align)
    in_place = is_planar and can_write(task, kernel.rank, draft.options.max_bytes)
    return staged_outputs(draft, task, align, in_place)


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
    a, b = (task.y, Window.pointwise(task.y)), (task.x, Window.over(problem.axes))
    if is_transposed:
        a, b = b, a
    maps = [_source_map(tiling, *side, SUBTILE_ROWS) for side in (a, b)]
    stores: Fields = {"partials": None, "pitch": 0, "partition_stride": 0, "filter": None}
    if partials := w.shape[0] if w.dtype is DType.F32 else 0:
        matrices = {"partials": w.written(), "pitch": w.shape[2], "partition_stride": w.strides[0]}
        stores = {**stores, **matrices}
    else:
        strides = {"k": w.strides[0], "tap": w.flat_stride(1, -2), "c": w.strides[-1]}
        stores = {
            **stores,
            "filter": {"data": w.written(), **strides, "is_paired": w.is_aligned(2)},
        }
    fields = {
        "loads": {"a": maps[0], "b": maps[1], "rows": _side(*a), "columns": _side(*b)},
        "stores": {
            **stores,
            "bias": bias
            and {
                "data": bias.written(),
                "is_along_columns": is_transposed != task.sums_x,
                "tiles": bias.shape[1],
                "count": bias.shape[2],
            },
        },
    }
    gemm = wgrad_gemm(task, tiling, partials, is_transposed)
    _launch(
        draft,
        tiling,
        fields,
        gemm,
        lambda: WgradTraffic(task).of(gemm, partials, is_transposed),
        Claim(),
    )


def _source_map(tiling: Tiling, view: View, window: Window, pixels: int) -> Mapped:
    if view.has_adjacent_channels:
        return im2col_map(view, view.read(), tiling.kernel.dtype, window, pixels)
    if (planes := as_planes(view)) is None:
        raise Declined(f"a piece of {view.name} is not made of aligned planes")
    return tiled_map(planes, view.read(), SUBTILE_ROWS, 1)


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
    fields: Fields,
    gemm: Gemm,
    traffic: Callable[[], Traffic],
    claim: Claim,
) -> None:
    info = draft.info
    schedule, size = tiling.schedule(gemm, info), tiling.cluster_size

    def work() -> Work:
        return claim.added_to(tiling.work(gemm, schedule, traffic(), info))

    blocks = schedule["clusters"] * size
    draft.launch(tiling.kernel, {**fields, "schedule": schedule}, blocks, work, cluster=size)
