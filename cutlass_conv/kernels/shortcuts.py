"""The two ways to add a block's shortcut convolution to its last one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from cutlass_conv.expression import Expression, parse
from cutlass_conv.kernels.pointwise.routes import add_pointwise
from cutlass_conv.planning import staging
from cutlass_conv.planning.plan import Declined, Draft
from cutlass_conv.planning.request import Epilogue, Pointwise, Shortcut, Task
from cutlass_conv.planning.views import View
from cutlass_conv.problem import Axis, Pass, Problem

# The scale that two filters with the scales t0 and t1 can share: their geometric mean, so that
# neither filter underflows, but at least 1/64 of the larger, so that neither overflows.
_SHARED = parse(
    "1;abs t0;abs t1;sqrt v0;sqrt v1;mul v2 v3;maximum v0 v1;mul v5 c0;maximum v4 v6;"
    "clamp_min v7 c1;return v8"
)
_RESCALED = Expression((*_SHARED.statements, ("div", "t0", "v8"), ("mul", "y", "v9")), ("v10",))
_BOUNDS = 1 / 64, 1e-30


@contextmanager
def in_one_sum(draft: Draft, task: Task) -> Iterator[Task]:
    """`task` for a kernel that adds the shortcut's products to its own sums.

    Those have one scale. If the two had their own, each filter is multiplied by its share.
    """
    shortcut, scale, align = task.shortcut, task.epilogue.scale, task.problem.dtype.vector
    assert shortcut is not None
    if shortcut.x.shape[-1] % align or task.padded_w or bool(scale) != bool(shortcut.scale):
        raise Declined("the filters would have to be padded, or only one has a scale")
    w, other = task.w, shortcut.w
    if scale and shortcut.scale:
        w = _rescaled(draft, w, scale, shortcut.scale)
        other = _rescaled(draft, other, shortcut.scale, scale)
        shared = draft.temporary("scale", scale.dtype.accumulator, scale.shape)
        source, second, result = (_as_pixel(view) for view in (scale, shortcut.scale, shared))
        add_pointwise(draft, Pointwise(source, (result,), _SHARED, (source, second), _BOUNDS))
        scale = shared
    x = staging.stage_activation(draft, shortcut.x, align)
    epilogue = replace(task.epilogue, scale=scale)
    yield replace(task, w=w, shortcut=Shortcut(x, other, None), epilogue=epilogue)


@contextmanager
def as_residual(draft: Draft, task: Task) -> Iterator[Task]:
    """`task` with the shortcut's result as its residual."""
    shortcut = task.shortcut
    assert shortcut is not None
    assert draft.plan is not None
    (k, c), (n, *sides, _) = shortcut.w.shape, shortcut.x.shape
    y = draft.temporary("shortcut", task.y.dtype, task.y.shape)
    w = shortcut.w.restrided(
        (k, *[1] * len(sides), c), (shortcut.w.strides[0], *[0] * len(sides), shortcut.w.strides[1])
    )
    problem = Problem(n, c, k, tuple(Axis(size, size, 1) for size in sides), 1, task.problem.dtype)
    draft.plan(draft, Task(Pass.FPROP, problem, shortcut.x, w, y, Epilogue(shortcut.scale)))
    yield replace(task, shortcut=None, epilogue=replace(task.epilogue, residual=y))


def _as_pixel(vector: View) -> View:
    return vector.restrided((1, 1, 1, *vector.shape), (0, 0, 0, *vector.strides))


def _rescaled(draft: Draft, w: View, own: View, other: View) -> View:
    """Each filter is an image of the pass."""
    result = draft.temporary(w.name, w.dtype, w.shape)
    source, target = (v if len(v.shape) > 2 else v.split(-1, 1).split(-1, 1) for v in (w, result))
    still = [0] * (len(source.shape) - 1)
    scales = tuple(v.restrided(source.shape, (*v.strides, *still)) for v in (own, other))
    add_pointwise(draft, Pointwise(source, (target,), _RESCALED, scales, _BOUNDS))
    draft.note_copy(w, "scaling")
    return result
