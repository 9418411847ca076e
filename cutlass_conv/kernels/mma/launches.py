"""One launch of a 2.x kernel: its arguments, its blocks and its work."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

from cutlass_conv.devices.base import DeviceInfo
from cutlass_conv.kernels.common.arguments import read_tensor, tensor, three_axes, written_tensor
from cutlass_conv.kernels.common.functor import (
    EpilogueSpec,
    epilogue_fields,
    norm_input,
    whole_operands,
)
from cutlass_conv.kernels.common.moments import claim_for_tiles
from cutlass_conv.kernels.mma.spec import ImplicitGemmSpec, Iterator, alignment
from cutlass_conv.kernels.mma.work import GemmWork
from cutlass_conv.planning.cost import Work
from cutlass_conv.planning.plan import Declined, Draft, Fields
from cutlass_conv.planning.request import Task
from cutlass_conv.planning.views import View
from cutlass_conv.problem import Pass, ceil_div

Launch = tuple[Fields, int, Callable[[], Work]]


def pixel_launch(draft: Draft, kernel: ImplicitGemmSpec, task: Task) -> Launch:
    """fprop or dgrad."""
    problem, output, is_fprop = task.problem, task.output, task.kind is Pass.FPROP
    depth = problem.c_per_group if is_fprop else problem.k_per_group
    steps = [axis.stride if kernel.strided else 1 for axis in problem.axes]
    if kernel.iterator is Iterator.STEM:
        iterations = all_iterations = ceil_div(problem.taps * depth, kernel.tile.k)
        if kernel.rank == 2 and problem.taps * depth % kernel.tile.k and not task.diagonal:
            # The last step runs past the filter, and multiplies the pixels below the window by
            # zero. With the filter as its one block, a tile that meets a NaN is done again.
            task = replace(task, diagonal=(depth, problem.k))
    else:
        all_iterations = problem.taps * ceil_div(depth, kernel.tile.k)
        iterations = all_iterations // problem.taps if kernel.strided else all_iterations

    written, filters = gemm_output(kernel, task, steps), read_tensor(task.w)
    if kernel.has_flat_taps:  # its iterator steps by these strides even along an axis of one tap
        step = task.w.flat_stride(1, -2) or 0
        filters = {**filters, "w": step, "h": step * problem.axes[-1].taps}
    fields = {
        "a": read_tensor(task.x if is_fprop else task.y),
        "a_group": depth,
        "b": filters,
        "b_group": problem.k_per_group * task.w.strides[0],
        "partitions": math.prod(steps),
        "iterations": iterations,
        "bias": None,
        "output": written,
    }
    pixels = problem.n * written["frames"] * written["rows"][0] * written["columns"][0]
    arguments, blocks, work = _launch(
        kernel, task, draft.info, fields, (pixels, written["channels"]), all_iterations
    )
    if task.epilogue.slots is None:
        return arguments, blocks, work

    sides = output.shape[1:-1]
    measured = filter(None, (output, norm_input(task)))
    if not all(_has_aligned_groups(v, problem.groups, v.dtype.vector) for v in measured):
        raise Declined("the kernel reads its tile back in runs of 16 bytes")
    if any(map(operator.lt, sides, steps)):
        raise Declined("a phase with no pixels would leave its slots unwritten")
    # The images of a shorter phase may start anywhere in a tile.
    spare = any(map(operator.mod, sides, steps))
    claim = claim_for_tiles(
        draft, task, pixels // problem.n, kernel.tile.m, math.prod(steps), spare
    )
    reread = output.count * output.dtype.size * (1 + bool(norm_input(task)))

    def with_measuring() -> Work:
        own = work()
        return claim.added_to(own._replace(l2_bytes=own.l2_bytes + reread))

    return (
        {**arguments, "epilogue": epilogue_fields(kernel, task, claim.fields)},
        blocks,
        with_measuring,
    )


def gemm_output(kernel: EpilogueSpec, task: Task, steps: Sequence[int] = (1, 1, 1)) -> Fields:
    """Those of `GemmOutput`. `steps` are from one pixel of a phase to the next."""
    problem, output = task.problem, task.output
    frames, rows, columns = (1, *map(ceil_div, output.shape[1:-1], steps))[-3:]
    channels, vector = output.shape[-1] // problem.groups, alignment(problem.dtype)
    views = (*task.outputs, *whole_operands(kernel, task.epilogue))
    return {
        "tensor": written_tensor(output),
        "images": problem.n,
        "frames": frames,
        "rows": [rows, max(1, rows - 1)],
        "columns": [columns, max(1, columns - 1)],
        "channels": channels,
        "group_stride": channels,
        "partition_stride": 0,
        "channel_stride": 1 if output.has_adjacent_channels else output.strides[-1],
        "is_aligned": all(_has_aligned_groups(v, problem.groups, vector) for v in views),
    }


def _has_aligned_groups(view: View, groups: int, elements: int) -> bool:
    return (view.split(-1, groups) if groups > 1 else view).is_aligned(elements)


def wgrad_launch(kernel: ImplicitGemmSpec, task: Task, info: DeviceInfo) -> Launch:
    """`task.w` has the partial sums: a filter for each split-K partition. So has the bias."""
    problem, partitions, bias = task.problem, task.w.shape[0], task.bias_gradient
    k, width = problem.k_per_group, problem.taps * problem.c_per_group
    iterations = ceil_div(problem.output_pixels, partitions * kernel.tile.k)
    fields = {
        "a": tensor(task.y.read(), w=task.y.flat_stride(0, -2) or 0),
        "a_group": k,
        "b": read_tensor(task.x),
        "b_group": problem.c_per_group,
        "partitions": partitions,
        "iterations": iterations,
        "bias": bias
        and {
            "data": bias.written(),
            "is_of_b": task.sums_x,
            "count": bias.shape[1] // problem.groups,
        },
        "output": {
            "tensor": tensor(task.w.written(), n=width),
            "images": k,
            "frames": 1,
            "rows": [1, 1],
            "columns": [1, 1],
            "channels": width,
            "group_stride": k * width,
            "partition_stride": task.w.strides[0],
            "channel_stride": 1,
            "is_aligned": True,
        },
    }
    return _launch(kernel, task, info, fields, (k, width), iterations * partitions)


def _launch(
    kernel: ImplicitGemmSpec,
    task: Task,
    info: DeviceInfo,
    fields: Fields,
    extent: tuple[int, int],
    all_iterations: int,
) -> Launch:
    """`extent` is the GEMM's M and N, and `all_iterations` is summed over the partitions."""
    tile, problem, (c, k) = kernel.tile, task.problem, task.diagonal or (0, 0)
    tiles_n = ceil_div(extent[1], tile.n)
    tiles = ceil_div(extent[0], tile.m) * tiles_n * problem.groups
    depth, width = (k, c) if task.kind is Pass.DGRAD else (c, k)
    frames, rows, columns = three_axes(problem.axes)
    arguments = {
        **fields,
        "n": problem.n,
        "c": problem.c_per_group,
        "k": problem.k_per_group,
        "frames": frames,
        "rows": rows,
        "columns": columns,
        "diagonal": {"depth": depth, "width": width},
        "tiles_n": tiles_n,
        "groups": problem.groups,
        "epilogue": epilogue_fields(kernel, task),
    }
    partitions = fields["partitions"]

    def work() -> Work:
        return GemmWork(task, info).on(kernel, extent, partitions, all_iterations)

    return arguments, tiles * partitions, work
