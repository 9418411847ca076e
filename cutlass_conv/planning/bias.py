"""The bias gradient from wgrad's own reading of dY.

dY is a task's `y`. In a transposed layer it is `x`, which wgrad reads once for each tap. The taps
of one stride then meet each pixel once, and only their sums are added up. They may miss a border at
the end of an axis, which is summed by itself.
"""

from __future__ import annotations

import operator

from cutlass_conv.planning.plan import Draft
from cutlass_conv.planning.request import Task
from cutlass_conv.planning.views import View, packed_strides
from cutlass_conv.problem import Axis, ceil_div

_FEWEST_PIXELS = 256  # in a partition
_MOST_BORDER = 1 / 4  # of dY. Beyond that, one pass over all of it is about as quick


def bias_partials(draft: Draft, task: Task, rows: int, pitch: int, groups: int = 1) -> View | None:
    """Room for so many `rows` of partial sums of dY, if the task wants them and can give them.

    In a row, each of the kernel's `groups` has `pitch` sums for each tap, up to the last tap that
    counts: dY's channels, and then any padding.
    """
    if (target := task.bias_gradient) is None:
        return None
    axes = task.problem.axes if task.sums_x else ()
    if not all(taps := [_covering_taps(axis) for axis in axes]):
        return None
    borders = _borders(task.x, axes, taps)
    if sum(one.count for one in borders) > _MOST_BORDER * min(task.x.count, 2**31):
        return None
    steps = packed_strides([*(axis.taps for axis in axes), pitch])[:-1]
    first, last = (sum(map(operator.mul, steps, [one[i] for one in taps])) for i in (0, -1))
    counts = [partitions_of(draft, one) for one in borders]
    shape = rows + sum(counts), groups, last + pitch
    partials = draft.temporary("partial sums", target.dtype.accumulator, shape)
    if borders:
        _zero(draft, partials.narrow(0, rows, sum(counts)), task.x)
    for i, border in enumerate(borders):
        own = partials.narrow(0, rows + sum(counts[:i]), counts[i])
        own = own.narrow(2, first, target.count // groups)
        draft.sum(border.split(-1, groups), own, partitioned=True)

    # Extents, with their strides in the partial sums and in the target.
    target, row = target.split(0, groups), groups * shape[2]
    strides = shape[2], *packed_strides(target.shape[1:])
    of_target = list(zip(target.shape, strides, target.strides, strict=True))
    summed = [(shape[0], row, 0), *zip(map(len, taps), steps, [0] * len(taps), strict=True)]
    summed += [axis for axis in of_target if not axis[2]]
    kept = [axis for axis in of_target if axis[2]] or [(1, 0, 0)]
    extents, strides, _ = zip(*summed, *kept, strict=True)
    source = partials.narrow(2, first, 1).restrided(extents, strides)
    extents, _, strides = zip(*kept, strict=True)
    draft.bias_sums.append((source, target.restrided(extents, strides)))
    return partials.restrided((rows, row), (row, 1))


def partitions_of(draft: Draft, view: View) -> int:
    """Into how many parts the reduce kernel should cut a sum over the pixels."""
    return min(2 * draft.info.sm_count, ceil_div(view.count // view.shape[-1], _FEWEST_PIXELS))


def _covering_taps(axis: Axis) -> range:
    """Adjacent taps that meet each input from the first on once, or none if there are no such."""
    first = min(axis.pad // axis.dilation, axis.taps - axis.stride)
    are_dense = first >= 0 and 1 in (axis.stride, axis.dilation)
    return range(first, first + axis.stride * are_dense)


def _borders(x: View, axes: tuple[Axis, ...], taps: list[range]) -> list[View]:
    """Parts of `x` that between them have each pixel that those taps miss."""
    found = []
    for i, (axis, own) in enumerate(zip(axes, taps, strict=True), 1):
        end = max(0, own.start * axis.dilation - axis.pad + axis.out * axis.stride)
        if end < axis.size:
            found.append(x.narrow(i, end, axis.size - end))
            x = x.narrow(i, 0, end)
    return found


def _zero(draft: Draft, packed: View, like: View) -> None:
    """As elements of `like`'s type, whose copy kernel the pass has anyway."""
    count = packed.span // like.dtype.size
    draft.copy(None, View(packed.name, packed.slot, like.dtype, (count,), (1,), packed.offset))
