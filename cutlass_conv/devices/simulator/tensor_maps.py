"""The simulator's tensor maps: the driver's rules for them, and their 128 bytes."""

from __future__ import annotations

import struct
from collections.abc import Iterator

from cutlass_conv.devices.base import TENSOR_MAP_BYTES, TensorMap
from cutlass_conv.errors import SimulatorError

# By CUtensorMapDataType. The types from 13 on pack elements of less than a byte.
_ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4)
_FIRST_FLOAT = 6
_INTERLEAVE_32B = 2
_SWIZZLE_SPANS = {1: 32, 2: 64, 3: 128}
_CORNER_BITS = {3: 16, 4: 8, 5: 5}  # by rank
_MAX_RANK = 5
_MAGIC = 0x70616D74
# As in `tma.cpp`. The address comes first, so that a launch can replace it.
_LAYOUT = struct.Struct("<Q4Q5Q5H5B6B3h3hI")
ADDRESS_ALIGNMENT = 16


def violations(tensor_map: TensorMap) -> Iterator[str]:
    """Each rule in `cuda.h` that the arguments of the tiled or the im2col encoder break."""
    t, rank = tensor_map, len(tensor_map.dims)
    is_im2col = t.lower_corner is not None or t.upper_corner is not None
    for name, count in (
        *(("data_type", 16), ("interleave", 3), ("swizzle", 7)),
        *(("l2_promotion", 4), ("oob_fill", 2)),
    ):
        if not 0 <= getattr(t, name) < count:
            yield f"{name} is {getattr(t, name)}, and must be from 0 to {count - 1}"
            return
    if not (least := 3 if is_im2col or t.interleave else 1) <= rank <= _MAX_RANK:
        yield f"the rank is {rank}, and must be from {least} to {_MAX_RANK}"
        return
    lengths = {"strides": rank - 1, "box": 2 if is_im2col else rank, "element_strides": rank}
    lengths |= dict.fromkeys(("lower_corner", "upper_corner") if is_im2col else (), rank - 2)
    for name, length in lengths.items():
        if len(getattr(t, name) or ()) != length:
            yield f"{name} is {getattr(t, name)}, and must have {length} entries at rank {rank}"
            return

    alignment = 32 if t.interleave == _INTERLEAVE_32B else ADDRESS_ALIGNMENT
    if t.address % alignment or not 0 <= t.address < 2**64:
        yield f"the address {t.address:#x} must be a multiple of {alignment}"
    if not all(1 <= size <= 2**32 for size in t.dims):
        yield f"dims {t.dims} must each be from 1 to 2^32"
    if not all(0 <= stride < 2**40 and stride % alignment == 0 for stride in t.strides):
        yield f"strides {t.strides} must be multiples of {alignment} below 2^40"
    if not all(1 <= step <= 8 for step in t.element_strides):
        yield f"element_strides {t.element_strides} must each be from 1 to 8"
    if t.interleave == _INTERLEAVE_32B and t.swizzle != 1:
        yield f"swizzle is {t.swizzle}, and a 32-byte interleave needs the 32-byte swizzle"
    if t.oob_fill and not _FIRST_FLOAT <= t.data_type < len(_ELEMENT_BYTES):
        yield f"oob_fill with NaN needs a float type, not data_type {t.data_type}"
    yield from _im2col_violations(t) if is_im2col else _tiled_violations(t)
    if not t.interleave and t.data_type < len(_ELEMENT_BYTES):
        inner = t.box[0] * _ELEMENT_BYTES[t.data_type]
        if inner % 16:
            yield f"the box's inner dimension has {inner} bytes, and must have a multiple of 16"
        if t.swizzle and inner > (span := _SWIZZLE_SPANS.get(t.swizzle, 128)):
            yield f"the box's inner dimension has {inner} bytes, more than the swizzle's {span}"


def _tiled_violations(t: TensorMap) -> Iterator[str]:
    if not all(1 <= size <= 256 for size in t.box):
        yield f"the box {t.box} must have sides from 1 to 256"


def _im2col_violations(t: TensorMap) -> Iterator[str]:
    channels, pixels = t.box
    if not (1 <= channels <= 256 and 1 <= pixels <= 1024):
        yield f"the box {t.box} must have 1 to 256 channels and 1 to 1024 pixels"
    bound = 2 ** (_CORNER_BITS[len(t.dims)] - 1)
    lower, upper = t.lower_corner or (), t.upper_corner or ()
    if not all(-bound <= corner < bound for corner in (*lower, *upper)):
        yield f"the corners {lower} and {upper} must be from {-bound} to {bound - 1}"
    if any(size + high <= low for size, low, high in zip(t.dims[1:], lower, upper, strict=False)):
        yield f"the corners {lower} and {upper} leave an empty box in dims {t.dims}"


def encode(tensor_map: TensorMap) -> bytes:
    t = tensor_map
    if broken := list(violations(t)):
        raise SimulatorError(f"invalid tensor map: {'; '.join(broken)}")
    if t.interleave or t.swizzle > len(_SWIZZLE_SPANS) or t.data_type >= len(_ELEMENT_BYTES):
        raise SimulatorError(
            f"the simulator lacks tensor maps with interleave {t.interleave}, swizzle "
            f"{t.swizzle} and data_type {t.data_type}"
        )
    if t.swizzle and t.box[0] * _ELEMENT_BYTES[t.data_type] < _SWIZZLE_SPANS[t.swizzle]:
        raise SimulatorError(f"the simulator lacks boxes that are narrower than their swizzle: {t}")

    def padded(values: tuple[int, ...] | None, length: int, filler: int) -> tuple[int, ...]:
        return (*(values or ()), *[filler] * length)[:length]

    return _LAYOUT.pack(
        t.address,
        *padded(t.strides, 4, 0),
        *(size for sizes in (t.dims, t.box, t.element_strides) for size in padded(sizes, 5, 1)),
        *(len(t.dims), t.data_type, _ELEMENT_BYTES[t.data_type], t.swizzle, t.oob_fill),
        t.lower_corner is not None,
        *(*padded(t.lower_corner, 3, 0), *padded(t.upper_corner, 3, 0), _MAGIC),
    ).ljust(TENSOR_MAP_BYTES, b"\0")
