"""`F.interpolate` as one operator, with its derivative. AOTAutograd would take it apart into many
slow steps, whose backward pass adds in no fixed order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from cutlass_conv.ops.operator import LIBRARY

_SETTINGS = (
    "SymInt[]? size, float[]? scale_factor, str mode, bool? align_corners, "
    "bool? recompute_scale_factor, bool antialias"
)


def interpolate(input: Tensor, *settings: Any) -> Tensor:
    with torch._C._DisableAutocast():
        return F.interpolate(input, *settings)


def interpolate_backward(gradient: Tensor, shape: Sequence[int], *settings: Any) -> Tensor:
    _, factors, mode, align_corners, recomputes, antialias = settings
    axes = gradient.dim() - 2
    stem = f"upsample_{mode.replace('-', '_')}{axes}d{'_aa' * antialias}"
    function = getattr(torch.ops.aten, f"{'_' * (antialias or '-' in mode)}{stem}_backward")
    corners = [bool(align_corners)] * (not mode.startswith("nearest"))
    scales = factors if factors and not recomputes else [None] * axes
    return function(gradient, gradient.shape[2:], shape, *corners, *scales)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.settings = inputs[0].shape, *inputs[1:]


def _backward(ctx: Any, gradient: Tensor) -> tuple:
    return INTERPOLATE_BACKWARD(gradient, *ctx.settings), *[None] * 6


LIBRARY.define(f"interpolate(Tensor input, {_SETTINGS}) -> Tensor")
LIBRARY.define(f"interpolate_backward(Tensor gradient, SymInt[] shape, {_SETTINGS}) -> Tensor")
LIBRARY.impl("interpolate", interpolate, "CompositeExplicitAutograd")
LIBRARY.impl(
    "interpolate_backward",
    lambda *given: interpolate_backward(*given).contiguous(),
    "CompositeExplicitAutograd",
)
INTERPOLATE = torch.ops.cutlass_conv.interpolate.default
INTERPOLATE_BACKWARD = torch.ops.cutlass_conv.interpolate_backward.default
torch.library.register_fake(INTERPOLATE, interpolate, lib=LIBRARY)
torch.library.register_fake(
    INTERPOLATE_BACKWARD, lambda gradient, shape, *_: gradient.new_empty(shape), lib=LIBRARY
)
torch.library.register_autograd(INTERPOLATE, _backward, setup_context=_save, lib=LIBRARY)
