"""Size classes: image sizes that are so near each other that one choice of route serves them all.

A class is a range of output pixels. Its typical size is a square near the top of that range, since
tiles that fill their last round of SMs there never need a round more. It depends on the range
alone, so a choice that is made there does not depend on which sizes came before.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from cutlass_conv.planning.request import GradientSums, Task
from cutlass_conv.planning.support import why_unsupported
from cutlass_conv.planning.views import ALIGNMENT, View
from cutlass_conv.problem import Axis, DType, Problem

# Below these, the best route changes from one size to the next.
_FEWEST_PIXELS, _SHORTEST_SIDE = 1024, 6
# From so many pixels for each SM on, a short last round of tiles hardly matters.
_MANY_PIXELS = 1024


class _Filter(NamedTuple):
    """An axis whose size is left open."""

    taps: int
    stride: int
    pad: int
    dilation: int


class _Irregular(Exception):
    """A view's strides do not follow from its sides, as a crop's do not."""


@lru_cache(maxsize=256)
def typical_problem(problem: Problem, sm_count: int) -> Problem | None:
    """`problem` at the typical size of its class, or None if it has no class."""
    if problem.output_pixels < _FEWEST_PIXELS or problem.rank != 2:
        return None
    axes = [
        _Filter(a.taps, a.stride, a.pad, a.dilation) if a.out >= max(_SHORTEST_SIDE, a.reach) else a
        for a in problem.axes
    ]
    pixels = _most_pixels(problem.output_pixels / sm_count) * sm_count
    return _problem_with(
        pixels, problem.n, problem.c, problem.k, tuple(axes), problem.groups, problem.dtype
    )


def typical_task(task: Task, sm_count: int) -> Task | None:
    """`task` at the typical size of its class, with each tensor laid out as it is now."""
    problem = None if task.arithmetic else typical_problem(task.problem, sm_count)
    if problem is None:
        return None
    rows, columns = problem.axes
    try:
        typical = Task(
            task.kind,
            problem,
            _resized(task.x, rows.size, columns.size),
            task.w,
            _resized(task.y, rows.out, columns.out),
            task.epilogue,
            task.diagonal,
            task.more_outputs,
            None,
            task.padded_w,
            task.moments,
            task.shortcut,
            task.bias_gradient,
            task.sums_x,
        )
        sides = typical.output.shape[1:-1]
        if isinstance(sums := task.moments, GradientSums):
            x, mean, rstd = (_resized(one, *sides) for one in (sums.input, sums.mean, sums.rstd))
            typical = replace(typical, moments=replace(sums, input=x, mean=mean, rstd=rstd))
        return typical.map_beside_output(lambda view: _resized(view, *sides))
    except _Irregular:
        return None


def _most_pixels(each: float) -> float:
    """The end of a class, for each SM: 2^i or 1.5 x 2^i, as the end of a round of tiles is."""
    low = 2.0 ** (math.ceil(math.log2(each)) - 1)
    return 1.5 * low if low < _MANY_PIXELS and each <= 1.5 * low else 2 * low


@lru_cache(maxsize=4096)
def _problem_with(
    pixels: float,
    n: int,
    c: int,
    k: int,
    axes: tuple[Axis | _Filter, ...],
    groups: int,
    dtype: DType,
) -> Problem | None:
    """The largest of at most so many pixels, with about equal sides where those are left open."""
    kept = [axis.out for axis in axes if isinstance(axis, Axis)]
    if not (open_sides := len(axes) - len(kept)):
        return None
    left, made = pixels / (n * math.prod(kept)), []
    for axis in axes:
        if isinstance(axis, _Filter):
            out = max(1, int(left ** (1 / open_sides)))
            left, open_sides = left / out, open_sides - 1
            axis = Axis(out * axis.stride, out, *axis)
        made.append(axis)
    problem = Problem(n, c, k, tuple(made), groups, dtype)
    return None if why_unsupported(problem) else problem


@lru_cache(maxsize=1024)
def _resized(view: View, height: int, width: int) -> View:
    (n, h, w, c), (image, row, column, channel) = view.shape, view.strides
    if h > 1 and w > 1 and row != w * column:
        raise _Irregular
    step, pixels = column or row, height * width
    if step and image >= h * w * step:
        image = _scaled(image, h * w, pixels)
    if step and channel >= h * w * step:
        channel = _scaled(channel, h * w, pixels)
    layout = (n, height, width, c), (image, width * step, step, channel)
    skew = (view.skew + view.offset) % ALIGNMENT
    return _view(view.name, view.slot, view.dtype, *layout, 0, skew)


def _scaled(stride: int, old: int, new: int) -> int:
    if stride % old:
        raise _Irregular
    return stride // old * new


_view = lru_cache(maxsize=4096)(View)  # the same objects, which compare at once
