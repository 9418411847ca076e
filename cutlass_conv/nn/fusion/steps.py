"""The functions that a rewritten graph calls."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cutlass_conv.errors import FallbackWarning, ToolchainError
from cutlass_conv.ops.context import ON_PYTORCH, is_on_pytorch, with_pins
from cutlass_conv.ops.fused import ACTIVATIONS, before_activation
from cutlass_conv.ops.layout import packed
from cutlass_conv.ops.operator import DTYPES
from cutlass_conv.ops.steps import (
    CONVOLUTION_STEP,
    MOMENTS_STEP,
    MOST_OPERANDS,
    POINTWISE_STEP,
    Step,
)
from cutlass_conv.ops.steps.statistics import Measures
from cutlass_conv.quant.inference import QUANTIZED_CONVOLUTION_STEP

# An expression's text, its operands and its constants; and a `Sampling` with its window.
NO_FUNCTION: tuple = "", (), ()
NO_SAMPLING: tuple = "same", (), (), (), ()
_NONE = (None,) * MOST_OPERANDS


def empty(
    shape: Sequence[int], order: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """`order` lists the axes from the slowest to the fastest."""
    return torch.empty_permuted(shape, order, dtype=dtype, device=device)


def restride(input: Tensor, order: tuple[int, ...], must_copy: bool) -> Tensor:
    if not must_copy and (ordered := input.permute(order)).is_contiguous():
        if not any(type(n) is int and n == 1 for n in input.shape[1:]):
            return input
        # The stride of an axis of one element still tells a convolution which format to give.
        return ordered.view(-1).view(ordered.shape).movedim(list(range(len(order))), order)
    result = empty(input.shape, order, input.dtype, input.device)
    if 3 <= input.dim() <= 5 and input.dtype in DTYPES and input.numel() and not input.is_neg():
        evaluate(input, (result,))
        return result
    return result.copy_(input)


def evaluate(
    input: Tensor,
    outs: tuple,
    function: tuple = NO_FUNCTION,
    sampling: tuple = NO_SAMPLING,
    winners: Tensor | None = None,
) -> None:
    text, operands, constants = function
    tensors = input, winners, *operands, *_NONE[len(operands) :], *(*outs, None)[:2]
    _run_or_leave_to_pytorch(POINTWISE_STEP, *tensors, *sampling, text, constants)


def measure(input: Tensor, measures: tuple) -> None:
    """`measures` are the fields of `Measures`."""
    _run_or_leave_to_pytorch(MOMENTS_STEP, input, *measures)


def convolve(
    input: Tensor,
    weight: Tensor,
    addends: tuple,
    outs: tuple,
    function: tuple,
    moments: Any,
    geometry: tuple,
    diagonal: tuple,
    activation: tuple,
    pins: str,
) -> None:
    """`addends` are a scale, a bias, a residual, and a shortcut: its input, weight, scale and
    stride. `moments` is None, or the fields of `Measures`."""
    scale, bias, residual, shortcut = addends
    transposed, groups = geometry[3], geometry[5]
    if groups > 1 and not transposed and weight.shape[1] * groups > input.shape[1]:
        parts = input.movedim(1, -1).unflatten(-1, (groups, -1))
        input = _padded(parts, weight.shape[1]).flatten(-2).movedim(-1, 1)
    others: tuple = None, None, None
    if shortcut is not None:
        source, *rest, stride = shortcut
        if max(stride) > 1:
            source = source[(..., *(slice(None, None, step) for step in stride))]
        others = source, *rest
    text, operands, constants = function
    measures, norm_operand = Measures(*moments or ()), -1
    if measures.norm_input is not None:
        norm_operand = next((i for i, t in enumerate(operands) if t is measures.norm_input), -1)
    tensors = input, weight, scale, bias, residual, *others, *operands, *_NONE[len(operands) :]
    settings = *geometry, diagonal, *activation, text, constants, *measures[9:], norm_operand
    try:
        CONVOLUTION_STEP.below_autograd(
            *tensors, *(*outs, None)[:2], *measures[:9], *settings, target(pins)
        )
    except ToolchainError:
        if not (
            text or moments or (transposed and (residual is not None or activation[0] != "none"))
        ):
            raise
        # The general epilogue does what it can, and passes of their own the rest.
        y = torch.empty_like(outs[0])
        head = ((scale, bias, None, None), ("none", 0.0)) if transposed else (addends, activation)
        convolve(
            input,
            weight,
            head[0],
            (y,),
            NO_FUNCTION,
            None,
            geometry,
            diagonal,
            head[1],
            pins,
        )
        if transposed:
            total = before_activation(y, None, None, residual)
            y = ACTIVATIONS[activation[0]].value(total, activation[1]).to(y.dtype)
        evaluate(y, outs, function)
        if moments:
            measure(outs[0], moments)


def convolve_codes(
    input: Tensor,
    codes: Tensor,
    scales: tuple,
    outs: tuple,
    function: tuple,
    geometry: tuple,
    activation: tuple,
    pins: str,
) -> None:
    """An int8 or fp8 layer. `scales` are the step's tensors from `input_scale` to its offset."""
    text, operands, constants = function
    tensors = input, codes, *scales, *operands, *_NONE[len(operands) :], *(*outs, None)[:2]
    settings = *geometry[:3], *geometry[4:], *activation, text, constants
    try:
        QUANTIZED_CONVOLUTION_STEP.below_autograd(*tensors, *settings, target(pins))
    except ToolchainError:
        if not text and activation[0] == "none" and outs[0].dtype is torch.float32:
            raise
        y = torch.empty_like(outs[0], dtype=torch.float32)
        convolve_codes(input, codes, scales, (y,), NO_FUNCTION, geometry, ("none", 0.0), pins)
        evaluate(ACTIVATIONS[activation[0]].value(y, activation[1]), outs, function)


CONVOLUTIONS = convolve, convolve_codes


def _padded(tensor: Tensor, width: int) -> Tensor:
    if is_on_pytorch():
        return torch.nn.functional.pad(tensor, (0, width - tensor.shape[-1]))
    return packed(tensor, width)


def target(pins: str = "") -> str:
    """It names no device, which the operator then finds for itself."""
    if is_on_pytorch():
        return ON_PYTORCH
    return f"|{pins}" if pins else with_pins("")


def _run_or_leave_to_pytorch(step: Step, *args: Any) -> None:
    try:
        step.below_autograd(*args, target())
    except ToolchainError:
        warnings.warn(
            "no kernel can be had for some passes between the convolutions of a fused model, so "
            "PyTorch runs those: write the bundle for the fused model, or install a compiler",
            FallbackWarning,
            stacklevel=1,
        )
        step.fall_back(step.named(*args, ON_PYTORCH))
