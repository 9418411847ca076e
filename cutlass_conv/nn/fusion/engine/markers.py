"""The calls that the passes put in a graph. Each works as it is, should no step take it over."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from cutlass_conv.nn.fusion.runtime import fold
from cutlass_conv.ops.convolution import as_aten_wants
from cutlass_conv.ops.fused import wide_type
from cutlass_conv.ops.geometry import Geometry
from cutlass_conv.ops.operator import LIBRARY
from cutlass_conv.ops.packing import pack
from cutlass_conv.ops.steps import statistics
from cutlass_conv.planning.grouping import GroupPacking


class Convolution(NamedTuple):
    """The arguments of `convolution`."""

    input: Any
    weight: Any
    bias: Any
    stride: Any
    padding: Any
    dilation: Any
    transposed: bool
    output_padding: Any  # as in `Geometry`
    groups: int
    pins: str
    partial: Any = None  # the sums over other input channels


def convolution(*args: Any) -> Tensor:
    call = Convolution(*args)
    input, geometry = as_aten_wants(call.input, Geometry(*call[3:9]))
    result = torch.ops.aten.convolution(input, call.weight, call.bias, *geometry)
    return result if call.partial is None else result + call.partial


def batch_norm(input: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return torch.addcmul(bias, input, scale).to(input.dtype)


def group_norm(
    input: Tensor, mean: Tensor, variance: Tensor, gain: Any, bias: Any, eps: float
) -> Tensor:
    result = (input - mean) * (variance + eps).rsqrt() * (1 if gain is None else gain)
    return (result if bias is None else result + bias).to(input.dtype)


def layer_norm(input: Tensor, gain: Any, bias: Any, eps: float) -> Tensor:
    """Over the channels."""
    variance, mean = torch.var_mean(input.to(wide_type(input)), 1, correction=0, keepdim=True)
    return group_norm(input, mean, variance, gain, bias, eps)


def rms_norm(input: Tensor, gain: Any, eps: float) -> Tensor:
    """Over the channels."""
    squares = input.to(wide_type(input)).square().mean(1, keepdim=True)
    return group_norm(input, torch.zeros_like(squares), squares, gain, None, eps)


def moments(input: Tensor, groups: int) -> Tensor:
    return statistics.moments(input, groups)


def moment(both: Tensor, which: int, rank: int) -> Tensor:
    """The means or the variances, shaped to broadcast over the pixels."""
    return both[(which, ..., *[None] * (rank - 2))]


def max_pool(input: Tensor, *window: Any) -> Tensor:
    return (F.max_pool2d if input.dim() == 4 else F.max_pool3d)(input, *window)


def upsample(input: Tensor, factors: Sequence[int]) -> Tensor:
    """Nearest, by whole factors."""
    return F.interpolate(input, [n * f for n, f in zip(input.shape[2:], factors, strict=True)])


def interpolate(input: Tensor, *settings: Any) -> Tensor:
    with torch._C._DisableAutocast():
        return F.interpolate(input, *settings)


def folded(weight: Tensor, channels: int, bias: Any, steps: Sequence[tuple]) -> tuple:
    """A scale and a bias for each channel, in at least fp32, or None where there is none."""

    def spread(value: Any) -> Any:
        if isinstance(value, (int, float)):
            return weight.new_full((channels,), value, dtype=wide_type(weight))
        return None if value is None else value.expand(channels)

    return tuple(map(spread, fold(weight, bias, steps)))


def packed(weight: Tensor, packing: tuple | None) -> Tensor:
    """With adjacent channels, and as `GroupPacking` says if that is given."""
    if packing is not None:
        return pack(weight, GroupPacking(*packing))
    if weight.stride(1) == 1 or weight.shape[1] == 1:
        return weight
    return weight.movedim(1, -1).contiguous().movedim(-1, 1)


def over_upsampling(weight: Tensor, factors: Sequence[int]) -> Tensor:
    """The filter of the transposed convolution that equals `upsample` and then this convolution.

    Taps that meet copies of one pixel are summed.
    """
    total = weight.to(wide_type(weight)).flip(list(range(2, weight.dim()))).transpose(0, 1)
    for axis, factor in enumerate(reversed(factors)):
        shifted = (F.pad(total, (0, 0) * axis + (i, factor - 1 - i)) for i in range(factor))
        total = torch.stack(list(shifted)).sum(0)
    return total.to(weight.dtype)


# AOTAutograd would take `F.interpolate` apart into many slow steps, so it sees this operator.
LIBRARY.define(
    "interpolate(Tensor input, SymInt[]? size, float[]? scale_factor, str mode, "
    "bool? align_corners, bool? recompute_scale_factor, bool antialias) -> Tensor"
)
LIBRARY.impl("interpolate", interpolate, "CompositeExplicitAutograd")
INTERPOLATE = torch.ops.cutlass_conv.interpolate.default
torch.library.register_fake(INTERPOLATE, interpolate, lib=LIBRARY)

NORMS = batch_norm, group_norm, layer_norm, rms_norm
SAMPLING = max_pool, upsample
ALL = convolution, *NORMS, *SAMPLING, moments, moment, interpolate, folded, packed, over_upsampling
