"""3D tasks that are really 2D. Two of their axes merge into one, and the 2D kernels take them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce

from cutlass_conv.planning import staging
from cutlass_conv.planning.plan import Draft
from cutlass_conv.planning.request import Task
from cutlass_conv.planning.splitting import with_axis
from cutlass_conv.planning.support import why_unsupported
from cutlass_conv.planning.views import View
from cutlass_conv.problem import ONE_PIXEL, Axis, Pass, Problem, ceil_div


def kernel_problem(task: Task) -> Problem:
    """The problem that a kernel gets: a 2D one, unless the task needs all three axes."""
    # A tensor whose channels are not adjacent is copied first, and the copy's axes merge.
    found = _merge(task, lambda view: not view.has_adjacent_channels)
    return task.problem if found is None else found[1]


def can_flatten(task: Task, rank: int) -> bool:
    """Whether `flattened` takes the task with its tensors as they are."""
    return task.problem.rank == rank or _merge(task, lambda _: False) is not None


def flattened(task: Task, rank: int) -> Task:
    """A task whose tensors have been staged, as a kernel of `rank` spatial axes takes it."""
    if task.problem.rank == rank:
        return task
    found = _merge(task, lambda _: False)
    assert found is not None, "`kernel_problem` has said that it is 2D"
    first, problem = found

    def merged(view: View, axis: int = first) -> View:
        size, stride = view.shape[axis] * view.shape[axis + 1], view.flat_stride(axis, axis + 1)
        return view.restrided(
            (*view.shape[:axis], size, *view.shape[axis + 2 :]),
            (*view.strides[:axis], stride or 0, *view.strides[axis + 2 :]),
        )

    x, w, y = map(merged, (task.x, task.w, task.y))
    return replace(task, problem=problem, x=x, w=w, y=y, padded_w=None).map_beside_output(merged)


def _merge(task: Task, is_copied: Callable[[View], bool]) -> tuple[int, Problem] | None:
    """The first of two adjacent axes of the task's views that can merge, and the 2D problem."""
    if task.problem.rank == 2:
        return None
    staged = task.x, task.y, task.epilogue.residual, *task.more_outputs
    views = [*(view for view in staged if view and not is_copied(view)), *task.epilogue.operands]
    views += filter(None, (task.epilogue.slots, task.shortcut.x if task.shortcut else None))
    for first in range(3):
        problem = _merged(task.problem, first)
        if problem and all(view.flat_stride(first, first + 1) is not None for view in views):
            return first, problem
    return None


def _merged(problem: Problem, first: int) -> Problem | None:
    axes = [Axis(problem.n, problem.n, 1), *problem.axes]
    outer, inner = axes[first : first + 2]
    if outer.is_pointwise and inner.is_pointwise:
        joined = Axis(outer.size * inner.size, outer.size * inner.size, 1)
    elif first and ONE_PIXEL in (outer, inner):
        joined = inner if outer == ONE_PIXEL else outer
    else:
        return None
    axes[first : first + 2] = [joined]
    planar = replace(problem, n=axes[0].size, axes=tuple(axes[1:]))
    return None if why_unsupported(planar) else planar


def trimmed(task: Task) -> Task:
    """The task less the taps that meet only padding and the pixels that a stride skips, if that
    makes it 2D: a single frame under a 3x3x3 filter, say. Else the task as it is."""
    if task.kind is Pass.DGRAD and not task.epilogue.is_bias_only:
        return task
    for axes in ((), (1,), (2,), (3,), (2, 3)):
        if kernel_problem(smaller := reduce(_made_pointwise, axes, task)).rank == 2:
            return smaller
    return task


@contextmanager
def trimming(draft: Draft, task: Task) -> Iterator[Task]:
    """`trimmed(task)`, once the part of the output that it leaves out has been written."""
    smaller = trimmed(task)
    if task.kind is not Pass.FPROP and smaller.output.count < task.output.count:
        staging.fill(draft, task.output, task.epilogue.bias)
    yield smaller


def _made_pointwise(task: Task, axis: int) -> Task:
    """If just one tap along the axis ever meets the input, and it does so for every output."""
    old = task.problem.axes[axis - 1]
    moved = (old.out - 1) * old.stride
    tap = max(0, ceil_div(old.pad - moved, old.dilation))
    last_tap = min(old.taps - 1, (old.size - 1 + old.pad) // old.dilation)
    start = tap * old.dilation - old.pad
    if tap != last_tap or start < 0 or start + moved >= old.size:
        return task
    return replace(
        task,
        problem=with_axis(task.problem, axis, Axis(old.out, old.out, 1)),
        x=task.x.narrow(axis, start, old.out, old.stride),
        w=task.w.narrow(axis, tap, 1),
        padded_w=task.padded_w and task.padded_w.narrow(axis, tap, 1),
        bias_gradient=None if task.sums_x and old.out < old.size else task.bias_gradient,
    )
