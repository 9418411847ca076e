"""The launches that turn slots into statistics: see `merge.h` and `merge_gradients.h`."""

from __future__ import annotations

import math
from dataclasses import replace

from cutlass_conv.generator.arch import WARP
from cutlass_conv.kernels.common.moments import make_slots, slot_fields
from cutlass_conv.kernels.pointwise.spec import MergeGradientsSpec, MergeSpec
from cutlass_conv.planning.cost import Work, sm_fill
from cutlass_conv.planning.plan import Draft, Fields
from cutlass_conv.planning.request import GradientSums, Moments, Statistics
from cutlass_conv.planning.views import View
from cutlass_conv.problem import ceil_div

_MOST_MERGED = 64  # by a thread, beyond which a launch of its own first makes the slots fewer
# Instructions that a thread issues, rounded from the machine code.
_SLOT, _MERGING = 30, 250


def add_merge(draft: Draft, slots: View, wanted: Statistics, pixels: int) -> None:
    """`pixels` are those that each image's slots cover between them."""
    if isinstance(wanted, Moments):
        _merge_moments(draft, slots, wanted)
    else:
        _merge_gradients(draft, slots, wanted, pixels)


def _merge_moments(draft: Draft, slots: View, moments: Moments) -> None:
    kernel = MergeSpec(slots.dtype, (*moments.running, slots)[0].dtype)
    channels = moments.output.shape[-1]
    members, count = channels // moments.groups, slots.shape[1]
    depth = kernel.threads // _lanes(kernel, moments.groups, members, count)
    if count * members > _MOST_MERGED * depth:
        fewer, lanes = _fewer(draft, kernel, slots, channels)
        _launch_moments(draft, kernel, slots, fewer, replace(moments, groups=channels), lanes)
        slots = fewer
    lanes = _lanes(kernel, moments.groups, members, slots.shape[1])
    _launch_moments(draft, kernel, slots, None, moments, lanes)


def _fewer(draft: Draft, kernel: MergeSpec, slots: View, channels: int) -> tuple[View, int]:
    """Room for a first launch's results, and its lanes."""
    (images, count, _), lanes = slots.shape, _lanes(kernel, channels, 1, 0)
    parts = min(ceil_div(count, 4 * kernel.threads // lanes), math.isqrt(count))
    return make_slots(draft, slots.dtype, images, parts, channels), lanes


def _lanes(kernel: MergeSpec, groups: int, members: int, slots: int) -> int:
    """Enough to fill a sector, and more where a thread would otherwise have little to merge."""
    wanted = max(
        ceil_div(4, members), kernel.threads // ceil_div(slots * members, 4) if slots else WARP
    )
    return 1 << (min(wanted, groups) - 1).bit_length()


def _launch_moments(
    draft: Draft, kernel: MergeSpec, slots: View, fewer: View | None, moments: Moments, lanes: int
) -> None:
    result, running = moments.output, (None, None) if fewer else moments.running or (None, None)
    fields = {
        "result": None if fewer else result.written(),
        "image_stride": result.strides[1],
        "variance_at": result.strides[0],
        "inverts": moments.eps is not None,
        "eps": moments.eps,
        "momentum": moments.momentum,
        "running_mean": running[0] and running[0].written(),
        "running_variance": running[1] and running[1].written(),
        "members": result.shape[-1] // moments.groups,
        "groups": moments.groups,
        "tiles": ceil_div(moments.groups, lanes),
    }
    _launch(draft, kernel, slots, fewer, result, lanes, fields)


def _merge_gradients(draft: Draft, slots: View, sums: GradientSums, pixels: int) -> None:
    gradients, (_, images, channels) = (sums.bias_gradient, sums.gain_gradient), sums.output.shape
    kernel = MergeGradientsSpec(slots.dtype, (sums.gain or gradients[0] or slots).dtype)
    members = channels // sums.groups
    fields = {
        **dict.fromkeys(("result", "rstd", "gain", "gain_gradient", "bias_gradient")),
        "image_stride": sums.output.strides[1],
        "offsets_at": sums.output.strides[0],
        "rstd_stride": sums.rstd.strides[0],
        "share": 1 / (pixels * members),
        "channels": channels,
        "members": members,
    }

    def cut(lanes: int, members: int) -> Fields:
        span = max(1, lanes // members) * members
        return {"span": span, "tiles": ceil_div(channels, span)}

    lanes = min(WARP, _lanes(kernel, channels, 1, slots.shape[1]))
    if slots.shape[1] * ceil_div(members, lanes) > _MOST_MERGED * kernel.threads // lanes:
        fewer, lanes = _fewer(draft, kernel, slots, channels)
        _launch(draft, kernel, slots, fewer, sums.output, lanes, {**fields, **cut(lanes, 1)})
        slots, lanes = fewer, min(WARP, _lanes(kernel, channels, 1, fewer.shape[1]))
    shares = make_slots(draft, slots.dtype, images, 1, channels)
    fields |= {
        "result": sums.output.written(),
        "rstd": sums.rstd.read(),
        "gain": sums.gain and sums.gain.read(),
    }
    if images == 1:
        names = "bias_gradient", "gain_gradient"
        fields |= {name: one and one.written() for name, one in zip(names, gradients, strict=True)}
    _launch(draft, kernel, slots, shares, sums.output, lanes, {**fields, **cut(lanes, members)})
    for i, gradient in enumerate(gradients if images > 1 else ()):
        if gradient:
            draft.sum(shares.narrow(-1, i, channels, 2), gradient)


def _launch(
    draft: Draft,
    kernel: MergeSpec,
    slots: View,
    to: View | None,
    result: View,
    lanes: int,
    fields: Fields,
) -> None:
    (_, images, channels), parts = result.shape, to.shape[1] if to else 1
    fields = {
        "from": slot_fields(slots, is_written=False),
        "to": to and slot_fields(to),
        "parts": parts,
        "lanes_log2": lanes.bit_length() - 1,
        **fields,
    }
    blocks, moved = images * parts * fields["tiles"], slots.count + (to or result).count
    moved *= slots.dtype.size
    issued = images * slots.shape[1] * channels * _SLOT + blocks * kernel.threads * _MERGING
    work = Work(moved, fill=sm_fill(blocks, draft.info), l2_bytes=moved, instructions=issued / WARP)
    draft.launch(kernel, fields, blocks, work)
