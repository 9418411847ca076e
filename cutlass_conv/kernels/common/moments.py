"""The slots of `moments.h`: making room for them, and handing each launch its own."""

from __future__ import annotations

import math
from typing import NamedTuple

from cutlass_conv.planning.cost import Work
from cutlass_conv.planning.plan import Declined, Draft, Fields
from cutlass_conv.planning.request import Task
from cutlass_conv.planning.views import View
from cutlass_conv.problem import DType, ceil_div, round_up

_SECTOR = 8  # floats. A slot's count has one to itself, after the channels


class Claim(NamedTuple):
    fields: Fields | None = None
    bytes: int = 0

    def added_to(self, work: Work) -> Work:
        if not self.bytes:
            return work
        return work._replace(bytes=work.bytes + self.bytes, l2_bytes=work.l2_bytes + self.bytes)


def make_slots(draft: Draft, dtype: DType, images: int, slots: int, channels: int) -> View:
    shape = images, slots, round_up(2 * channels, _SECTOR) + _SECTOR
    return draft.temporary("moments", dtype.accumulator, shape)


def slot_fields(slots: View, is_written: bool = True, first: int = 0) -> Fields:
    """`first` is the channel that the kernel will call 0."""
    own = slots.narrow(-1, 2 * first, slots.shape[-1] - 2 * first)
    return {
        "data": own.written() if is_written else own.read(),
        "image_stride": slots.strides[0],
        "slot_stride": slots.shape[-1],
        "count_at": own.shape[-1] - _SECTOR,
        "slots": slots.shape[1],
    }


def slots_for_tiles(pixels: int, rows: int, images: int) -> int:
    """The most tiles of so many rows that one image meets, where tiles run on into the next."""
    latest = (rows - math.gcd(pixels, rows)) * (images > 1)
    return ceil_div(latest + pixels, rows)


def claim_for_tiles(
    draft: Draft, task: Task, pixels: int, rows: int, phases: int = 1, spare: int = 0
) -> Claim:
    """For `measure_tile`, with so many pixels in each image and phase."""
    if (piece := task.epilogue.slots) is None:
        return Claim()
    images = piece.shape[0]
    if not piece.strides[0]:
        piece, pixels, images = piece.narrow(0, 0, 1), pixels * images, 1
    return _claim(draft, piece, slots_for_tiles(pixels, rows, images) + spare, phases)


def claim_slots(draft: Draft, task: Task, each: int) -> Claim:
    """For a launch that fills `each` slots for each of its images, if it measures."""
    return _claim(draft, task.epilogue.slots, each, 1) if task.epilogue.slots else Claim()


def _claim(draft: Draft, piece: View, each: int, phases: int) -> Claim:
    assert draft.slots is not None
    (_, capacity, pitch), size = draft.slots.shape, piece.dtype.size
    image, first = divmod((piece.offset - draft.slots.offset) // size, capacity * pitch)
    # The kernel's images may be measured as one: a batch norm's, or the frames of a volume.
    images, frames = (piece.shape[0], 1) if piece.strides[0] else (1, piece.shape[0])
    start = draft.filled.get((piece.offset, images), 0)
    if (end := start + each * phases * frames) > capacity:
        raise Declined("the slots would be too many to be worth it")
    draft.filled[piece.offset, images] = end
    own = draft.slots.narrow(0, image, images).narrow(1, start, end - start)
    fields = {**slot_fields(own, first=first // 2), "slots": each}
    if frames > 1:
        fields["image_stride"] = each * phases * pitch
    return Claim(fields, images * (end - start) * (2 * piece.shape[-1] + _SECTOR) * size)
