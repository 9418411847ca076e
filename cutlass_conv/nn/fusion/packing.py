"""How `fuse` packs a weight, so that no call has to copy it."""

from __future__ import annotations

from typing import Any

import torch

from cutlass_conv.compat import old_names
from cutlass_conv.kernels.mma.routes import joined_groups
from cutlass_conv.kernels.mma.spec import alignment
from cutlass_conv.ops.operator import DTYPES
from cutlass_conv.planning.grouping import STEM_CHANNELS, GroupPacking
from cutlass_conv.problem import DType, round_up

# Joining groups into a wider one than this wastes more products than it saves in copies.
_WIDEST_GROUP = 128


def choose_packing(weight: Any, groups: int) -> GroupPacking:
    """From the weight's shape and dtype. It depends neither on the GPU nor on the input."""
    k, c = weight.shape[0] // groups, weight.shape[1]
    if weight.dtype not in DTYPES or (groups > 1 and c == 1):  # depthwise kernels take any strides
        return GroupPacking(groups, 1, c, c)
    dtype = DType.TF32 if weight.dtype is torch.float32 else DTYPES[weight.dtype]
    align = alignment(dtype)
    if groups == 1:
        is_stem = c <= STEM_CHANNELS and align > 1
        return GroupPacking(1, 1, c, STEM_CHANNELS if is_stem else round_up(c, align))

    def is_left_alone(option: GroupPacking) -> bool:
        return joined_groups(option.padded, option.joined * k, option.groups, dtype) == 1

    counts = (n for n in range(1, groups + 1) if n == 1 or n * max(c, k) <= _WIDEST_GROUP)
    options = [
        GroupPacking(groups // n, n, n * c, round_up(n * c, align))
        for n in counts
        if not groups % n
    ]
    return min(
        filter(is_left_alone, options),
        key=lambda option: option.padded != option.channels,  # which costs a copy of the input
        default=GroupPacking(groups, 1, c, c, is_final=False),
    )


__getattr__ = old_names(__name__)
