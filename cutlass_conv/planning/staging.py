"""The layout adapter: gives kernels channels-last, aligned operands, and copies only if it must."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import lru_cache

from cutlass_conv.planning.plan import Declined, Draft
from cutlass_conv.planning.request import Task
from cutlass_conv.planning.splitting import has_far_frames, phases
from cutlass_conv.planning.views import View, packed_strides
from cutlass_conv.problem import Pass, leaves_gaps, round_up


def stage_activation(
    draft: Draft, view: View, align: int, groups: int = 1, flat_pixels: bool = False
) -> View:
    """`view` with each group's channels adjacent, and padded with zeros to a multiple of `align`.

    With `flat_pixels`, one stride also walks all its pixels.
    """
    width = view.shape[-1] // groups
    padded = round_up(width, align)
    if padded == width:
        groups, width, padded = 1, view.shape[-1], view.shape[-1]
    if draft.staged and (earlier := draft.staged.get((view, groups, padded))):
        return earlier
    is_walkable = _is_compact(draft, view) and not (flat_pixels and view.flat_stride(0, -2) is None)
    if (reason := _reason_to_copy(view, align, padded != width, is_walkable)) is None:
        return view
    staged = draft.temporary(view.name, view.dtype, (*view.shape[:-1], groups * padded))
    draft.copy(view.split(-1, groups), staged.split(-1, groups))
    draft.note_copy(view, reason)
    draft.staged[view, groups, padded] = staged
    return staged


def may_copy(task: Task) -> bool:
    """Whether a route may have to copy an activation, or to fill pixels that no tap reaches."""
    axes = task.problem.axes if task.kind is Pass.DGRAD else ()
    has_gaps = any(leaves_gaps(a.taps, a.stride, a.dilation) for a in axes)
    return has_gaps or not all(view.is_aligned(view.dtype.vector) for view in (task.x, task.y))


def as_if_staged(task: Task, align: int) -> Task:
    """For an estimate: with packed tensors in place of those that would be copied."""

    def staged(view: View) -> View:
        shape = *view.shape[:-1], round_up(view.shape[-1], align)
        return (
            view
            if view.is_aligned(align)
            else View(view.name, view.slot, view.dtype, shape, packed_strides(shape))
        )

    x, w, y = staged(task.x), staged(task.w), staged(task.y)
    return task if x is task.x and w is task.w and y is task.y else replace(task, x=x, w=w, y=y)


def stage_filter(
    draft: Draft,
    view: View,
    align: int,
    shape: tuple[int, int, int],
    packed: int = 1,
    flat_taps: bool = True,
) -> View:
    """`view` as `shape` = (groups, K in each, C in each), with zeros where that is larger.

    Each of those groups holds `packed` of the convolution's own along its diagonal.
    """
    groups, k, c = shape
    full = (groups * k, *view.shape[1:-1], c)
    is_walkable = _is_compact(draft, view) and not (flat_taps and view.flat_stride(1, -2) is None)
    reason = _reason_to_copy(view, align, full != view.shape, is_walkable)
    if reason is None:
        return view
    staged = draft.temporary(view.name, view.dtype, full)
    if packed == 1:
        draft.copy(view.split(0, groups), staged.split(0, groups))
    else:
        source = view.split(0, groups).split(1, packed)
        draft.copy(None, staged)
        draft.copy(source, _diagonal(staged.split(0, groups), source.shape))
    draft.note_copy(view, reason if packed == 1 else "grouping")
    return staged


def finish_filter(draft: Draft, partials: View, view: View, groups: int, packed: int = 1) -> None:
    """The reverse of `stage_filter`, for wgrad: sums the first axis of `partials` into `view`."""
    draft.sum(*_filter_blocks(partials, view, groups, packed))


@lru_cache(maxsize=1024)
def _filter_blocks(partials: View, view: View, groups: int, packed: int) -> tuple[View, View]:
    target = view.split(0, groups).split(1, packed)
    return _diagonal(partials.split(1, groups), target.shape), target


def staged_outputs(
    draft: Draft, task: Task, align: int = 1, in_place: bool = False
) -> AbstractContextManager[Task]:
    """`task` with outputs that a kernel can write: its own, or temporaries that are then copied."""
    if in_place or all(view.is_aligned(align) for view in task.outputs):
        return nullcontext(task)
    return _copied_outputs(draft, task, align)


@contextmanager
def _copied_outputs(draft: Draft, task: Task, align: int) -> Iterator[Task]:
    padded = round_up(task.output.shape[-1], align)
    reasons = [_reason_to_copy(v, align, padded != v.shape[-1], True) for v in task.outputs]
    staged = [
        view
        if reason is None
        else draft.temporary(view.name, view.dtype, (*view.shape[:-1], padded))
        for view, reason in zip(task.outputs, reasons, strict=True)
    ]
    x, y = (task.x, staged[0]) if task.kind is Pass.FPROP else (staged[0], task.y)
    yield replace(task, x=x, y=y, more_outputs=tuple(staged[1:]))
    for view, temporary, reason in zip(task.outputs, staged, reasons, strict=True):
        if reason is not None:
            draft.copy(temporary.narrow(-1, 0, view.shape[-1]), view)
            draft.note_copy(view, reason)


def stage_source(draft: Draft, task: Task, align: int, groups: int = 1) -> Task:
    """`task` with the activation that it reads staged: X in fprop, and dY in dgrad."""
    return task.with_source(stage_activation(draft, task.source, align, groups))


def close_frames(draft: Draft, piece: Task) -> AbstractContextManager[Task]:
    """One of the `pieces` of a task, with its source copied if `has_far_frames`."""
    is_far = has_far_frames(piece, draft.options.max_bytes)
    return _with_packed_source(draft, piece) if is_far else nullcontext(piece)


@contextmanager
def _with_packed_source(draft: Draft, piece: Task) -> Iterator[Task]:
    with draft.scratch():
        yield piece.with_source(packed_copy(draft, piece.source))


def packed_copy(draft: Draft, view: View) -> View:
    """A channels-last copy of `view` with no gaps, and no padding."""
    packed = draft.temporary(view.name, view.dtype, view.shape)
    draft.copy(view, packed)
    draft.note_copy(view, "layout")
    return packed


def stage_phases(draft: Draft, task: Task, channels: int) -> list[Task]:
    """The `phases` of a dgrad. Pixels that none of them writes first get the bias, or zeros.

    `channels` leaves out any padding of X, which the bias does not cover.
    """
    parts = phases(task)
    if sum(part.x.count for part in parts) < task.x.count:
        if not task.epilogue.is_bias_only:
            raise Declined("some pixels are in no phase, and would miss the epilogue")
        fill(draft, task.x.narrow(-1, 0, channels), task.epilogue.bias)
    return parts


def fill(draft: Draft, view: View, bias: View | None) -> None:
    """Write what an empty sum gives: the bias, or zeros."""
    still = [0] * (len(view.shape) - 1)
    draft.copy(bias and bias.restrided(view.shape, (*still, bias.strides[0])), view)


def _is_compact(draft: Draft, view: View) -> bool:
    """Splitting a launch shortens a view's axes, but cannot close gaps between its elements."""
    return view.span < draft.options.max_bytes or view.span <= view.count * view.dtype.size


def _reason_to_copy(view: View, align: int, needs_padding: bool, is_walkable: bool) -> str | None:
    if not (view.has_adjacent_channels and is_walkable):
        return "layout"
    if needs_padding:
        return "padding"
    return None if view.is_aligned(align) else "alignment"


def _diagonal(view: View, shape: tuple[int, ...]) -> View:
    """(..., groups, K, *taps, C) as (..., groups, block, k, *taps, c), for blocks of k by c."""
    k, c, rank = shape[2], shape[-1], len(shape) - 2
    outer, (k_stride, *taps, _) = view.strides[:-rank], view.strides[-rank:]
    strides = (*outer, k * k_stride + c, k_stride, *taps, 1)
    return view.restrided((*view.shape[: -rank - 1], *shape), strides)
