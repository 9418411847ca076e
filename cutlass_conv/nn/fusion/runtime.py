"""Folding batch norms, and all else that the first release's pickled graphs call by these names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._prims_common import are_strides_like_channels_last_or_false as _looks_channels_last

from cutlass_conv.compat import old_names
from cutlass_conv.ops.fused import ACTIVATIONS, run_fused, window_of
from cutlass_conv.problem import output_extent


class EpilogueConfig(NamedTuple):
    activation: str = "none"
    slope: float = 0.0
    written: str = ""  # which operand of the add it changed in place: "output" or "residual"


def is_nhwc(tensor: Tensor) -> bool:
    """Whether a convolution of this tensor, or with it, is channels-last in PyTorch."""
    # Under `torch.jit.trace`, sizes are tensors.
    shape = [int(n) for n in tensor.shape] if torch.jit.is_tracing() else tensor.shape
    return _looks_channels_last(shape, tensor.stride())


def wide_type(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def fold(weight: Tensor, bias: Any, steps: Sequence[tuple]) -> tuple[Tensor | None, Tensor | None]:
    """One scale and one bias, in at least fp32, for a convolution's bias and the steps after it.

    The scale stays out of the weight, which would otherwise be rounded again or overflow.
    """
    scale: Any = None
    wide = wide_type(weight.dtype)
    bias = None if bias is None else bias.to(wide)
    for kind, *operands in steps:
        values: list[Any] = [v.reshape(-1).to(wide) if torch.is_tensor(v) else v for v in operands]
        factor, shift = (values[0], None) if kind == "scale" else (None, values[0])
        if kind == "batch norm":
            mean, variance, gain, shift, eps = values
            factor = (variance + eps).rsqrt() if gain is None else gain * (variance + eps).rsqrt()
            bias = -mean if bias is None else bias - mean
        if factor is not None:
            scale = factor if scale is None else scale * factor
            bias = None if bias is None else bias * factor
        if shift is not None:
            bias = shift if bias is None else bias + shift
    return scale, bias


def convolve(
    input: Tensor,
    weight: Tensor,
    vectors: tuple[Tensor | None, Tensor | None],
    residual: Tensor | None,
    window: tuple,
    groups: int,
    epilogue: tuple[str, float, str],
    channels_last: bool | None,
    diagonal: tuple[int, ...] = (),
) -> Tensor:
    if window[1] is None:
        window = _same_window(input, weight, window)
    operands, (activation, slope, written) = (input, weight, *vectors), epilogue
    if residual is None or _fits(residual, input, weight, window):
        return run_fused(
            *operands, residual, *window, groups, activation, slope, channels_last, diagonal
        )
    # The residual matched the output in the example, but here the add broadcasts or promotes.
    result = run_fused(*operands, None, *window, groups, "none", 0.0, channels_last, diagonal)
    total = result + residual
    dtype = {"output": result, "residual": residual}.get(written, total).dtype
    return ACTIVATIONS[activation].value(total.to(dtype), slope)


def conv2d_same(
    input: Tensor, weight: Tensor, bias: Any, stride: Any, _: str, dilation: Any, groups: int
) -> Tensor:
    """A convolution that pads as TensorFlow does, at any stride."""
    strides, _padding, dilations, _extra = window_of(weight.shape[2:], stride, 0, dilation)
    window, batch = (strides, None, dilations, None), input.reshape(-1, *input.shape[-3:])
    result = convolve(batch, weight, (None, bias), None, window, groups, EpilogueConfig(), None)
    return result if input.dim() == 4 else result.squeeze(0)


def _same_window(input: Tensor, weight: Tensor, window: tuple) -> tuple:
    stride, _, dilation, _ = window
    axes = zip(input.shape[2:], weight.shape[2:], stride, dilation, strict=True)
    rows, columns = (max(0, (taps - 1) * d - (size - 1) % s) for size, taps, s, d in axes)
    return stride, (rows // 2, columns // 2), dilation, (rows % 2, columns % 2)


def _fits(residual: Tensor, input: Tensor, weight: Tensor, window: tuple) -> bool:
    (n, _, h, w), (k, _, r, s) = input.shape, weight.shape
    stride, padding, dilation, extra = window
    p = output_extent(h, r, stride[0], 2 * padding[0] + extra[0], dilation[0])
    q = output_extent(w, s, stride[1], 2 * padding[1] + extra[1], dilation[1])
    dtype = input.dtype
    if torch._C._is_any_autocast_enabled() and dtype is not torch.float64:
        device = input.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else dtype
    return residual.dtype is dtype and residual.shape == (n, k, p, q)


__getattr__ = old_names(__name__)
