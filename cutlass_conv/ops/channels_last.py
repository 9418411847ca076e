"""The convolution's two operators with results that are always channels-last. Compilers put them in
a graph that already has its backward pass, so they have no derivatives."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from cutlass_conv.ops.convolution import BACKWARD, FORWARD, Backward, Forward
from cutlass_conv.ops.operator import Call


def channels_last_order(rank: int) -> tuple[int, ...]:
    """The axes of an image from the slowest to the fastest."""
    return 0, *range(2, rank), 1


def axis_order(tensor: Tensor) -> tuple[int, ...]:
    """The same for any tensor. Symbolic strides count as they were in the traced call."""
    strides = [n if isinstance(n, int) else int(n.node.hint or 0) for n in tensor.stride()]
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


def _channels_last(like: Tensor, device: torch.device | str) -> Tensor:
    order = channels_last_order(like.dim())
    return torch.empty_permuted(like.shape, order, dtype=like.dtype, device=device)


class _Forward(Forward):
    name = "convolution_channels_last"

    def outputs(self, device: torch.device | str, call: Call) -> Sequence[Tensor]:
        return [_channels_last(super().outputs(device, call)[0], device)]


class _Backward(Backward):
    """The weight's gradient has the weight's strides, as an optimizer wants them."""

    name = "convolution_backward_channels_last"

    def outputs(self, device: torch.device | str, call: Call) -> Sequence[Tensor]:
        dx, dw, db = super().outputs(device, call)
        dx = _channels_last(dx, device) if call.output_mask[0] else dx
        return dx, torch.empty_like(call.weight, device=device) if call.output_mask[1] else dw, db


FORWARD_CHANNELS_LAST, BACKWARD_CHANNELS_LAST = _Forward(), _Backward()
for _ours, _plain in ((FORWARD_CHANNELS_LAST, FORWARD), (BACKWARD_CHANNELS_LAST, BACKWARD)):
    flop_registry[_ours.op.overloadpacket] = flop_registry[_plain.overloadpacket]
