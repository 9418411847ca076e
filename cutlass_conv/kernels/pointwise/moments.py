"""The two ways to get the statistics of a convolution's output: in its epilogue, or after it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from cutlass_conv.expression import Expression
from cutlass_conv.generator.arch import WARP
from cutlass_conv.kernels.common.arguments import read_tensor
from cutlass_conv.kernels.common.functor import operand_fields
from cutlass_conv.kernels.common.moments import make_slots, slot_fields, slots_for_tiles
from cutlass_conv.kernels.pointwise.merging import add_merge
from cutlass_conv.kernels.pointwise.spec import MeasureSpec
from cutlass_conv.planning import staging
from cutlass_conv.planning.cost import SECTOR_BYTES, Work, sm_fill
from cutlass_conv.planning.plan import Declined, Draft
from cutlass_conv.planning.request import GradientSums, Statistics, Task
from cutlass_conv.planning.views import View
from cutlass_conv.problem import ceil_div

# A convolution gets a slot for so many pixels, and so many more for the ends of its launches.
_PIXELS_IN_SLOT, _SPARE_SLOTS = 24, 32
# Instructions that a thread issues, rounded from the machine code.
_VALUE, _TILE = 7, 300


def with_slots(task: Task, slots: View | None = None) -> Task:
    """`task` with slots in place of its moments. Any view will do for asking who could take it."""
    wanted, epilogue, shape = task.moments, task.epilogue, task.output.shape
    assert wanted is not None
    slots = slots or wanted.output.restrided(wanted.output.shape[1:], wanted.output.strides[1:])
    spread = slots.restrided(shape, (slots.strides[0], *[0] * (len(shape) - 2), 2))
    if isinstance(wanted, GradientSums):
        has_input = wanted.input in epilogue.operands
        operands = *epilogue.operands, *[wanted.input] * (not has_input), wanted.mean
        epilogue = replace(
            epilogue,
            function=epilogue.function or Expression(),
            operands=operands,
            norm_operands=(operands.index(wanted.input), len(operands) - 1),
        )
    return replace(task, moments=None, epilogue=replace(epilogue, slots=spread))


@contextmanager
def measuring(draft: Draft, task: Task) -> Iterator[Task]:
    """`task` with an epilogue that fills slots, which are merged afterwards."""
    assert task.moments is not None
    if isinstance(task.moments, GradientSums) and task.moments.input.is_broadcast:
        raise Declined("an epilogue fetches a norm's input as a whole operand")
    _, images, channels = task.moments.output.shape
    pixels = task.output.count // (images * channels)
    capacity = pixels // _PIXELS_IN_SLOT + _SPARE_SLOTS
    slots = draft.slots = make_slots(draft, task.output.dtype, images, capacity, channels)
    draft.filled = {}
    yield with_slots(task, slots)
    counts, offsets = set(draft.filled.values()), {offset for offset, _ in draft.filled}
    if len(counts) != 1 or len(offsets) < len(draft.filled):
        raise Declined("its launches cut the images differently")
    add_merge(draft, slots.narrow(1, 0, counts.pop()), task.moments, pixels)


@contextmanager
def measuring_after(draft: Draft, task: Task) -> Iterator[Task]:
    """`task` with no moments, which a pass of their own then takes."""
    assert task.moments is not None
    yield replace(task, moments=None)
    add_moments(draft, task.output, task.moments)


def add_moments(draft: Draft, source: View, moments: Statistics) -> None:
    views = [source]
    if is_gradient := isinstance(moments, GradientSums):
        views.append(moments.input)
    views = [staging.stage_activation(draft, view, view.dtype.vector) for view in views]
    views += [moments.mean] if isinstance(moments, GradientSums) else []
    kernel, (_, images, channels) = MeasureSpec(source.dtype, is_gradient), moments.output.shape
    batch, pixels = source.shape[0], math.prod(source.shape[1:-1])
    step = max(1, min(batch, draft.options.max_bytes // 2 // pixels))  # rows count in 32 bits
    starts = range(0, batch, step)
    each = slots_for_tiles(pixels, kernel.rows, step)
    if images < batch:
        each = ceil_div(step * pixels, kernel.rows)
    slots = make_slots(
        draft, source.dtype, images, each * (len(starts) if images < batch else 1), channels
    )
    for i, start in enumerate(starts):
        count = min(step, batch - start)
        own = slots.narrow(1, i * each, each) if images < batch else slots.narrow(0, start, count)
        _launch(draft, kernel, own, channels, *(view.narrow(0, start, count) for view in views))
    add_merge(draft, slots, moments, batch * pixels // images)


def _launch(
    draft: Draft,
    kernel: MeasureSpec,
    slots: View,
    channels: int,
    source: View,
    norm_input: View | None = None,
    mean: View | None = None,
) -> None:
    images, *sides, _ = source.shape
    sectors = ceil_div(channels * source.dtype.size, SECTOR_BYTES)
    fields = {
        "source": read_tensor(source),
        "norm_input": norm_input and read_tensor(norm_input),
        "mean": operand_fields(mean),
        **dict(zip(("frames", "rows", "columns"), (1, *sides)[-3:], strict=True)),
        "images": images,
        "channels": channels,
        "sectors": sectors,
        "slots": slot_fields(slots),
    }
    warps = ceil_div(images * math.prod(sides), kernel.rows) * sectors
    blocks, values = (
        ceil_div(warps, kernel.threads // WARP),
        source.count * (1 + kernel.is_gradient),
    )
    moved, issued = (
        values * source.dtype.size + slots.count * slots.dtype.size,
        values * _VALUE / WARP + warps * _TILE,
    )
    work = Work(moved, fill=sm_fill(blocks, draft.info), l2_bytes=moved, instructions=issued)
    draft.launch(kernel, fields, blocks, work)
