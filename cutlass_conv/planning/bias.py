"""The bias gradient from wgrad's own reading of dY.

dY is a task's `y`. In a transposed layer it is `x`, which wgrad reads once for each tap. The taps
of one stride then meet each pixel once, and only their sums are added up.
"""

from __future__ import annotations

import operator

from cutlass_conv.planning.plan import Draft
from cutlass_conv.planning.request import Task
from cutlass_conv.planning.views import View, packed_strides
from cutlass_conv.problem import Axis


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
    steps = packed_strides([*(axis.taps for axis in axes), pitch])[:-1]
    first, last = (sum(map(operator.mul, steps, [one[i] for one in taps])) for i in (0, -1))
    width = last + pitch
    partials = draft.temporary("partial sums", target.dtype.accumulator, (rows, groups * width))

    # Extents, with their strides in the partial sums and in the target.
    target = target.split(0, groups)
    strides = width, *packed_strides(target.shape[1:])
    walk = [(rows, groups * width, 0), *zip(map(len, taps), steps, [0] * len(taps), strict=True)]
    own = list(zip(target.shape, strides, target.strides, strict=True))
    walk += [axis for axis in own if not axis[2]]
    kept = [axis for axis in own if axis[2]] or [(1, 0, 0)]
    shape, strides, _ = zip(*walk, *kept, strict=True)
    source = partials.narrow(1, first, 1).restrided(shape, strides)
    shape, _, strides = zip(*kept, strict=True)
    draft.bias_sums.append((source, target.restrided(shape, strides)))
    return partials


def _covering_taps(axis: Axis) -> range:
    """Adjacent taps that between them meet each input once, or none if there are no such."""
    first = min(axis.pad // axis.dilation, axis.taps - axis.stride)
    end = first * axis.dilation - axis.pad + axis.out * axis.stride
    is_covered = first >= 0 and end >= axis.size and 1 in (axis.stride, axis.dilation)
    return range(first, first + axis.stride * is_covered)
