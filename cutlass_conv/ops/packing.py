"""Weights in the form that the kernels read: KRSC, padded, and with small groups joined."""

from __future__ import annotations

import torch
from torch import Tensor

from cutlass_conv.planning.grouping import GroupPacking


def pack(weight: Tensor, packing: GroupPacking) -> Tensor:
    """Its shape is still PyTorch's KCRS, and its format is channels-last."""
    k, _, *taps = weight.shape
    packed = weight.new_zeros(k, *taps, packing.padded).movedim(-1, 1)
    blocks = _blocks(packed, packing)
    blocks.copy_(weight.reshape(blocks.shape))
    return packed


def unpack(packed: Tensor, packing: GroupPacking) -> Tensor:
    """A contiguous copy of the weight as PyTorch shapes it."""
    return _blocks(packed, packing).clone(memory_format=torch.contiguous_format).flatten(0, 2)


def _blocks(packed: Tensor, packing: GroupPacking) -> Tensor:
    """The view (group, original group in it, k, c, R, S) of the blocks on the diagonal."""
    used = packed[:, : packing.channels].unflatten(1, (packing.joined, -1))
    return used.unflatten(0, (packing.groups, packing.joined, -1)).diagonal(0, 1, 3).movedim(-1, 1)
