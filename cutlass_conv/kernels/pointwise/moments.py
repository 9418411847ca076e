"""Launches that take moments, and the two ways to get those of a convolution's output."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from cutlass_conv.generator.arch import WARP
from cutlass_conv.kernels.common.arguments import read_tensor
from cutlass_conv.kernels.common.moments import make_slots, slot_fields, slots_for_tiles
from cutlass_conv.kernels.pointwise.spec import MeasureSpec, MergeSpec
from cutlass_conv.planning import staging
from cutlass_conv.planning.cost import SECTOR_BYTES, Work, sm_fill
from cutlass_conv.planning.plan import Declined, Draft
from cutlass_conv.planning.request import Moments, Task
from cutlass_conv.planning.views import View
from cutlass_conv.problem import ceil_div

# A convolution gets a slot for so many pixels, and so many more for the ends of its launches.
_PIXELS_IN_SLOT, _SPARE_SLOTS = 24, 32
_MOST_MERGED = 64  # by a thread, beyond which a launch of its own first makes the slots fewer
# Instructions that a thread issues, rounded from the machine code.
_VALUE, _TILE, _SLOT, _MERGING = 7, 300, 30, 250


def with_slots(task: Task, slots: View | None = None) -> Task:
    """`task` with slots in place of its moments. Any view will do for asking who could take it."""
    slots, shape = slots or task.output, task.output.shape
    spread = slots.restrided(shape, (slots.strides[0], *[0] * (len(shape) - 2), 2))
    return replace(task, moments=None, epilogue=replace(task.epilogue, slots=spread))


@contextmanager
def measuring(draft: Draft, task: Task) -> Iterator[Task]:
    """`task` with an epilogue that fills slots, which are merged afterwards."""
    assert task.moments is not None
    images, *sides, channels = task.output.shape
    capacity = math.prod(sides) // _PIXELS_IN_SLOT + _SPARE_SLOTS
    slots = draft.slots = make_slots(draft, task.output.dtype, images, capacity, channels)
    draft.filled = {}
    yield with_slots(task, slots)
    counts, offsets = set(draft.filled.values()), {offset for offset, _ in draft.filled}
    if len(counts) != 1 or len(offsets) < len(draft.filled):
        raise Declined("its launches cut the images differently")
    _add_merge(draft, slots.narrow(1, 0, counts.pop()), task.moments)


@contextmanager
def measuring_after(draft: Draft, task: Task) -> Iterator[Task]:
    """`task` with no moments, which a pass of their own then takes."""
    assert task.moments is not None
    yield replace(task, moments=None)
    add_moments(draft, task.output, task.moments)


def add_moments(draft: Draft, source: View, moments: Moments) -> None:
    kernel, (images, *sides, channels) = MeasureSpec(source.dtype), source.shape
    pixels = math.prod(sides)
    if images > 1 and images * pixels >= draft.options.max_bytes // 2:  # rows count in 32 bits
        for start, count in ((0, images // 2), (images // 2, images - images // 2)):
            part = replace(moments, output=moments.output.narrow(1, start, count))
            add_moments(draft, source.narrow(0, start, count), part)
        return
    source = staging.stage_activation(draft, source, source.dtype.vector)
    each = slots_for_tiles(pixels, kernel.rows, images)
    slots = make_slots(draft, source.dtype, images, each, channels)
    sectors = ceil_div(channels * source.dtype.size, SECTOR_BYTES)
    fields = {
        "source": read_tensor(source),
        **dict(zip(("frames", "rows", "columns"), (1, *sides)[-3:], strict=True)),
        "images": images,
        "channels": channels,
        "sectors": sectors,
        "slots": slot_fields(slots),
    }
    warps = ceil_div(images * pixels, kernel.rows) * sectors
    blocks = ceil_div(warps, kernel.threads // WARP)
    moved = source.count * source.dtype.size + slots.span
    issued = source.count * _VALUE / WARP + warps * _TILE
    work = Work(moved, fill=sm_fill(blocks, draft.info), l2_bytes=moved, instructions=issued)
    draft.launch(kernel, fields, blocks, work)
    _add_merge(draft, slots, moments)


def _add_merge(draft: Draft, slots: View, moments: Moments) -> None:
    (_, images, channels), kernel = moments.output.shape, MergeSpec(slots.dtype)
    members, count = channels // moments.groups, slots.shape[1]
    if count * members > _MOST_MERGED * kernel.threads // _lanes(
        kernel, moments.groups, members, count
    ):
        depth = kernel.threads // _lanes(kernel, channels, 1, 0)
        parts = min(ceil_div(count, 4 * depth), math.isqrt(count))
        fewer = make_slots(draft, slots.dtype, images, parts, channels)
        _launch_merge(
            draft, slots, fewer, replace(moments, groups=channels), kernel.threads // depth
        )
        slots, count = fewer, parts
    _launch_merge(draft, slots, None, moments, _lanes(kernel, moments.groups, members, count))


def _lanes(kernel: MergeSpec, groups: int, members: int, slots: int) -> int:
    """Enough to fill a sector, and more where a thread would otherwise have little to merge."""
    wanted = max(
        ceil_div(4, members), kernel.threads // ceil_div(slots * members, 4) if slots else WARP
    )
    return 1 << (min(wanted, groups) - 1).bit_length()


def _launch_merge(
    draft: Draft, slots: View, fewer: View | None, moments: Moments, lanes: int
) -> None:
    result, kernel = moments.output, MergeSpec(slots.dtype)
    (_, images, channels), parts = result.shape, fewer.shape[1] if fewer else 1
    tiles = ceil_div(moments.groups, lanes)
    fields = {
        "from": slot_fields(slots, is_written=False),
        "to": fewer and slot_fields(fewer),
        "result": None if fewer else result.written(),
        "image_stride": result.strides[1],
        "variance_at": result.strides[0],
        "members": channels // moments.groups,
        "groups": moments.groups,
        "tiles": tiles,
        "parts": parts,
        "lanes_log2": lanes.bit_length() - 1,
    }
    blocks, moved = (
        images * parts * tiles,
        (slots.count + (fewer or result).count) * slots.dtype.size,
    )
    issued = (
        images * slots.shape[1] * channels * _SLOT + blocks * kernel.threads * _MERGING
    ) / WARP
    work = Work(moved, fill=sm_fill(blocks, draft.info), l2_bytes=moved, instructions=issued)
    draft.launch(kernel, fields, blocks, work)
