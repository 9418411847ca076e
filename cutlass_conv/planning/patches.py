"""3D convolutions whose windows tile the input: patch embeddings, and a U-Net's upsampling.

With each window's values as the channels of one pixel, such a layer is pointwise. Every product is
then useful however few the channels, and dgrad is one launch and not one for each tap.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from cutlass_conv.planning import staging
from cutlass_conv.planning.plan import Draft
from cutlass_conv.planning.request import Task
from cutlass_conv.planning.support import why_unsupported
from cutlass_conv.planning.views import View, packed_strides
from cutlass_conv.problem import Axis, Pass


def over_patches(task: Task) -> Task | None:
    """The pointwise task, if there is one. Its X has the layout that `gathering` will give it."""
    problem, w = task.problem, _in_filter_order(task.w, task)
    tiles = (
        (a.pad, a.dilation) == (0, 1)
        and (a.stride == a.taps or a.out == 1)
        and a.out * a.taps <= a.size
        for a in problem.axes
    )
    if problem.groups > 1 or problem.taps == 1 or not all(tiles) or w.flat_stride(1, -1) != 1:
        return None
    if task.arithmetic or (task.kind is Pass.DGRAD and not task.epilogue.is_bias_only):
        return None
    width, patches = problem.taps * problem.c, _patches(task)
    shape = (*patches.shape[:4], width)
    strides = (*patches.strides[:4], 1) if _is_in_place(patches) else packed_strides(shape)
    pointwise = replace(problem, c=width, axes=tuple(Axis(a.out, a.out, 1) for a in problem.axes))
    w = w.restrided((problem.k, 1, 1, 1, width), (w.strides[0], 0, 0, 0, 1))
    simpler = replace(
        task, problem=pointwise, x=patches.restrided(shape, strides), w=w, padded_w=None
    )
    if task.sums_x and task.bias_gradient:
        bias = _over_window(task.bias_gradient, task) if patches.count == task.x.count else None
        simpler = replace(simpler, bias_gradient=bias)
    return None if why_unsupported(pointwise) else simpler


@contextmanager
def gathering(draft: Draft, task: Task) -> Iterator[Task]:
    """`over_patches(task)`, and a copy that gathers X before it, or in dgrad scatters it after."""
    simpler, patches, is_dgrad = over_patches(task), _patches(task), task.kind is Pass.DGRAD
    assert simpler is not None
    if is_dgrad and patches.count < task.x.count:
        staging.fill(draft, task.x, task.epilogue.bias)
    if is_dgrad and task.epilogue.bias:
        simpler = replace(simpler, epilogue=replace(task.epilogue, bias=_for_each_tap(draft, task)))
    if _is_in_place(patches):
        yield simpler
        return

    # A transposed layer's two gradients read the same patches.
    matrix = draft.staged.get((patches,))
    if matrix is None:
        matrix = draft.temporary(patches.name, patches.dtype, patches.shape)
        if not is_dgrad:
            draft.copy(patches, matrix)
            draft.note_copy(patches, "layout")
            draft.staged[(patches,)] = matrix
    yield replace(simpler, x=matrix.restrided(simpler.x.shape, simpler.x.strides))
    if is_dgrad:
        draft.copy(matrix, patches)
        draft.note_copy(patches, "layout")


def _patches(task: Task) -> View:
    """X as N, Z, P, Q, and then the four axes of a window."""
    (n, *spatial, c), taps = task.x.strides, task.w.shape[1:-1]
    steps = (stride * count for stride, count in zip(spatial, taps, strict=True))
    shape = (*task.y.shape[:-1], *task.w.shape[1:])
    return _in_filter_order(task.x.restrided(shape, (n, *steps, *spatial, c)), task)


def _in_filter_order(view: View, task: Task) -> View:
    """With its last axes, T, R, S and C, in the order that the filter has in memory."""
    last = sorted(range(-4, 0), key=lambda axis: -task.w.strides[axis])
    order = [*range(len(view.shape) - 4), *last]
    return view.restrided([view.shape[i] for i in order], [view.strides[i] for i in order])


def _is_in_place(patches: View) -> bool:
    return patches.flat_stride(4, -1) == 1


def _over_window(vector: View, task: Task) -> View:
    """A value for each of X's channels, broadcast to the axes of a window."""
    return _in_filter_order(vector.restrided(task.w.shape[1:], (0, 0, 0, *vector.strides)), task)


def _for_each_tap(draft: Draft, task: Task) -> View:
    """A transposed layer's bias, repeated for each value of a window."""
    bias = task.epilogue.bias
    assert bias is not None
    repeated = _over_window(bias, task)
    made = draft.temporary(bias.name, bias.dtype, repeated.shape)
    draft.copy(repeated, made)
    return made.restrided([made.count], [1])
