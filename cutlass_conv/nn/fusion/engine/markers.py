"""The calls that the passes put in a graph. Each works as it is, should no step take it over."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from cutlass_conv.nn.fusion import steps
from cutlass_conv.nn.fusion.engine.interpolation import interpolate, interpolate_backward
from cutlass_conv.nn.fusion.runtime import fold
from cutlass_conv.ops.channels_last import BACKWARD_CHANNELS_LAST
from cutlass_conv.ops.codes import stored_as
from cutlass_conv.ops.convolution import as_aten_wants
from cutlass_conv.ops.fused import wide_type
from cutlass_conv.ops.geometry import Geometry
from cutlass_conv.ops.packing import pack
from cutlass_conv.ops.steps import statistics
from cutlass_conv.ops.steps.pooling import argmax_pool, unpool
from cutlass_conv.ops.steps.statistics import gradient_sums, norm_moments
from cutlass_conv.planning.grouping import GroupPacking
from cutlass_conv.quant.inference.encoding import convolve_in_torch, encoding_of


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
    scale: Any = None  # of each filter, which `weight` lacks
    # An int8 or fp8 layer has these, and packed codes as its weight. Its input may be codes too.
    input_scale: Any = None
    input_offset: Any = None
    sum_range: Any = None
    ranged_at: Any = None
    dtype: Any = None  # of its result

    @property
    def is_quantized(self) -> bool:
        return self.input_scale is not None


def convolution(*args: Any) -> Tensor:
    call = Convolution(*args)
    if call.is_quantized:
        tensors = call.input, call.weight.movedim(1, -1), call.input_scale, call.scale, call.bias
        return convolve_in_torch(*tensors, call.input_offset, Geometry(*call[3:9]), call.dtype)
    input, geometry = as_aten_wants(call.input, Geometry(*call[3:9]))
    weight = call.weight
    if call.scale is not None:
        shape = [-1 if axis == call.transposed else 1 for axis in range(weight.dim())]
        weight = (weight * call.scale.reshape(shape)).to(weight.dtype)
    result = torch.ops.aten.convolution(input, weight, call.bias, *geometry)
    return result if call.partial is None else result + call.partial


def convolution_backward(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The arguments of our operator of that name, with pins for its target."""
    return BACKWARD_CHANNELS_LAST.below_autograd(*args[:-1], steps.target(args[-1]))


def normalize(input: Tensor, mean: Tensor, rstd: Tensor, gain: Any, bias: Any) -> Tensor:
    result = (input - mean) * (rstd if gain is None else rstd * gain)
    return (result if bias is None else result + bias).to(input.dtype)


def normalize_backward(
    gradient: Tensor, rstd: Tensor, gain: Any, through_moments: tuple, dtype: torch.dtype
) -> Tensor:
    """`through_moments` is empty for a frozen norm, and else as `statistics` describes."""
    result = gradient * (rstd if gain is None else rstd * gain)
    if through_moments:
        input, mean, slope, offset = through_moments
        result = result + ((input - mean) * slope + offset)
    return result.to(dtype)


def frozen_moments(mean: Tensor, variance: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    """Running statistics, as `norm_moments` would give a batch's."""
    return torch.stack([mean.to(dtype), (variance.to(dtype) + eps).rsqrt()])[:, None]


def of_groups(both: Tensor, members: int) -> Tensor:
    """Moments with one value for each group, and not for each channel."""
    return both[..., ::members].contiguous()


def of_channels(both: Tensor, members: int) -> Tensor:
    return both[..., None].expand(*both.shape, members).contiguous().flatten(2)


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


def quantize(
    input: Tensor, inverse_scale: Tensor, dtype: torch.dtype, offset: Any = None
) -> Tensor:
    values = input.float() if offset is None else input.float() - offset
    return stored_as(values * inverse_scale, dtype)


def dequantize(codes: Tensor, scale: Tensor, dtype: torch.dtype, offset: Any = None) -> Tensor:
    result = codes.float() * scale
    return (result if offset is None else result + offset).to(dtype)


def sums_to_codes(sum_range: Tensor, dtype: torch.dtype, channels: int) -> Tensor:
    """For each channel, the factor that gives a sum of `sum_range` the largest code."""
    return encoding_of(dtype).scale_for(sum_range).reciprocal().repeat(channels)


def undone_offset(weight: Tensor, input_offset: Tensor, factor: Tensor) -> Tensor:
    """The bias that gives a layer with `factor` for its scales the results of an input that had no
    offset subtracted, so that they lie round zero."""
    return weight.flatten(1).sum(1) * factor * input_offset


def codes_to_results(factor: Tensor, layer: tuple, affine: tuple, rank: int) -> Tensor:
    """A scale and an offset that undo `sums_to_codes`, and apply a layer's own scales and bias.

    `layer` has those three, and any `undone_offset`. `affine` is the scale and the bias of a batch
    norm after it, or empty.
    """
    input_scale, weight_scale, bias, undone = layer
    scale = input_scale * weight_scale / factor
    offset = torch.zeros_like(scale) if bias is None else bias
    if undone is not None:
        offset = offset - undone * weight_scale / factor
    if affine:
        gain, shift = (one.flatten() for one in affine)
        scale, offset = scale * gain, offset * gain + shift
    return torch.stack([scale, offset]).view(2, -1, *[1] * (rank - 2))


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


def folded(weight: Tensor, channels: int, bias: Any, affine: Sequence[tuple]) -> tuple:
    """A scale and a bias for each channel, in at least fp32, or None where there is none."""

    if weight.itemsize == 1:
        weight = weight.new_empty(0, dtype=torch.float32)

    def spread(value: Any) -> Any:
        if isinstance(value, (int, float)):
            return weight.new_full((channels,), value, dtype=wide_type(weight))
        return None if value is None else value.expand(channels)

    return tuple(map(spread, fold(weight, bias, affine)))


def packed(weight: Tensor, packing: tuple | None) -> Tensor:
    """With adjacent channels, and as `GroupPacking` says if that is given."""
    if packing is not None:
        made = pack(weight, GroupPacking(*packing))
        return storage if (storage := _storage_if_equal(weight, made)) is not None else made
    if weight.stride(1) == 1 or weight.shape[1] == 1:
        return weight
    return weight.movedim(1, -1).contiguous().movedim(-1, 1)


def _storage_if_equal(weight: Tensor, padded: Tensor) -> Tensor | None:
    """A fused layer's weight is a view of its padded form, which is then not held again."""
    size = padded.numel() * padded.itemsize
    if type(padded) is not Tensor or weight.is_meta or weight.untyped_storage().nbytes() != size:
        return None
    whole = weight.detach().as_strided(padded.shape, padded.stride(), 0)
    return whole if torch.equal(whole, padded) else None


def weight_norm_scale(direction: Tensor, magnitude: Tensor) -> Tensor:
    """What each filter of `direction` is multiplied by."""
    return magnitude.flatten() / direction.to(wide_type(direction)).flatten(1).norm(dim=1)


def over_upsampling(weight: Tensor, factors: Sequence[int]) -> Tensor:
    """The filter of the transposed convolution that equals `upsample` and then this convolution.

    Taps that meet copies of one pixel are summed.
    """
    total = weight.to(wide_type(weight)).flip(list(range(2, weight.dim()))).transpose(0, 1)
    for axis, factor in enumerate(reversed(factors)):
        shifted = (F.pad(total, (0, 0) * axis + (i, factor - 1 - i)) for i in range(factor))
        total = torch.stack(list(shifted)).sum(0)
    return total.to(weight.dtype)


NORMS = batch_norm, group_norm, layer_norm, rms_norm, normalize, normalize_backward
SAMPLING = max_pool, upsample, unpool
MEASURING = moments, norm_moments, gradient_sums  # their first argument
ALL = (
    *(convolution, convolution_backward, interpolate, interpolate_backward),
    *(*NORMS, *SAMPLING, *MEASURING, moment, frozen_moments, of_groups, of_channels),
    *(argmax_pool, folded, packed, weight_norm_scale, over_upsampling),
    *(quantize, dequantize, sums_to_codes, undone_offset, codes_to_results),
)
