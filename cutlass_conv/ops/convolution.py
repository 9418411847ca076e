"""The operators `cutlass_conv::convolution` and `cutlass_conv::convolution_backward`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.flop_counter import register_flop_formula

from cutlass_conv.generator.arch import Arch
from cutlass_conv.ops.geometry import (
    Geometry,
    check_alike,
    check_shape,
    empty_result,
    is_channels_last,
    make_problem,
    output_shape,
)
from cutlass_conv.ops.operator import Operator, math_type, view_of
from cutlass_conv.planning.request import BiasGradient, Epilogue, Request, Task
from cutlass_conv.problem import Pass, Problem

_GEOMETRY = (
    "int[] stride, int[] padding, int[] dilation, bool transposed, int[] output_padding, int groups"
)


class Forward(Operator):
    name = "convolution"
    schema = f"(Tensor input, Tensor weight, Tensor? bias, {_GEOMETRY}, str target) -> Tensor"
    tensors = 3

    def outputs(self, device: torch.device | str, *args: Any) -> Sequence[Tensor]:
        input, weight, bias = args[:3]
        shape = output_shape(input, weight, Geometry(*args[3:9]))
        check_shape("bias", bias, shape[1:2], weight)
        check_alike(input, weight=weight, bias=bias)
        return [empty_result(input, shape, is_channels_last(input, weight), device)]

    def request(self, arch: Arch, outputs: Sequence[Tensor], *args: Any) -> Request:
        (input, weight, bias), geometry = args[:3], Geometry(*args[3:9])
        problem = problem_of(input, weight, outputs[0], geometry, arch)
        source, w = view_of("input", 0, input), view_of("weight", 1, weight)
        result = view_of("output", 3, outputs[0])
        epilogue = Epilogue(bias=None if bias is None else view_of("bias", 2, bias))
        if geometry.transposed:
            return Request((Task(Pass.DGRAD, problem, result, w, source, epilogue),), slots=4)
        return Request((Task(Pass.FPROP, problem, source, w, result, epilogue),), slots=4)

    def fall_back(self, *args: Any) -> Sequence[Tensor]:
        input, geometry = as_aten_wants(args[0], Geometry(*args[3:9]))
        return [torch.ops.aten.convolution(input, args[1], args[2], *geometry)]


class Backward(Operator):
    """A gradient that `output_mask` leaves out comes back with no elements."""

    name = "convolution_backward"
    schema = (
        f"(Tensor grad_output, Tensor input, Tensor weight, {_GEOMETRY}, bool[3] output_mask, "
        "str target) -> (Tensor, Tensor, Tensor)"
    )
    tensors = 3

    def outputs(self, device: torch.device | str, *args: Any) -> Sequence[Tensor]:
        (grad, input, weight), mask = args[:3], args[9]
        shape = output_shape(input, weight, Geometry(*args[3:9]))
        check_shape("grad_output", grad, shape, weight)
        check_alike(input, weight=weight, grad_output=grad)
        channels_last = is_channels_last(input, weight)
        outputs = [torch.empty(0, dtype=input.dtype, device=device) for _ in mask]
        if mask[0]:
            outputs[0] = empty_result(input, input.shape, channels_last, device)
        if mask[1]:
            outputs[1] = _empty_weight_gradient(weight, channels_last, device)
        if mask[2]:
            outputs[2] = torch.empty(shape[1], dtype=input.dtype, device=device)
        return outputs

    def request(self, arch: Arch, outputs: Sequence[Tensor], *args: Any) -> Request:
        (grad, input, weight), geometry, mask = args[:3], Geometry(*args[3:9]), args[9]
        problem = problem_of(input, weight, grad, geometry, arch)
        dy, x = view_of("grad_output", 0, grad), view_of("input", 1, input)
        tasks: list[Task | BiasGradient] = []
        if mask[0]:
            dx, w = view_of("grad_input", 3, outputs[0]), view_of("weight", 2, weight)
            if geometry.transposed:
                tasks.append(Task(Pass.FPROP, problem, dy, w, dx))
            else:
                tasks.append(Task(Pass.DGRAD, problem, dx, w, dy))
        if mask[1]:
            wide, narrow = (dy, x) if geometry.transposed else (x, dy)
            dw = view_of("grad_weight", 4, outputs[1])
            tasks.append(Task(Pass.WGRAD, problem, wide, dw, narrow))
        if mask[2]:
            tasks.append(BiasGradient(dy, view_of("grad_bias", 5, outputs[2])))
        return Request(tuple(tasks), slots=6)

    def fall_back(self, *args: Any) -> Sequence[Tensor | None]:
        grad, original, weight = args[:3]
        input, geometry = as_aten_wants(original, Geometry(*args[3:9]))
        backward = torch.ops.aten.convolution_backward
        dx, dw, db = backward(grad, input, weight, [grad.shape[1]], *geometry, args[9])
        return None if dx is None else dx[tuple(map(slice, original.shape))], dw, db


def problem_of(
    input: Tensor, weight: Tensor, output: Tensor, geometry: Geometry, arch: Arch
) -> Problem:
    x, y = (output, input) if geometry.transposed else (input, output)
    return make_problem(x.shape, weight.shape, y.shape, geometry, math_type(input.dtype, arch))


def _empty_weight_gradient(
    weight: Tensor, channels_last: bool, device: torch.device | str
) -> Tensor:
    """A 1x1 weight is in both formats at once, and DDP wants exactly the strides that it has."""
    result = empty_result(weight, weight.shape, channels_last, device)
    if all(
        n == 1 or a == b
        for n, a, b in zip(weight.shape, weight.stride(), result.stride(), strict=True)
    ):
        return torch.empty_strided(weight.shape, weight.stride(), dtype=weight.dtype, device=device)
    return result


def as_aten_wants(input: Tensor, geometry: Geometry) -> tuple[Tensor, Geometry]:
    """aten pads both sides alike, so the extra padding after the input has to be made."""
    if geometry.transposed or not any(geometry.output_padding):
        return input, geometry
    sides = [side for extra in reversed(geometry.output_padding) for side in (0, extra)]
    return F.pad(input, sides), geometry._replace(output_padding=[0] * len(geometry.stride))


FORWARD = Forward().op
BACKWARD = Backward().op


def pass_flops(weight: Sequence[int], narrow_side: Sequence[int]) -> int:
    return 2 * math.prod(narrow_side) * math.prod(weight[1:])


@register_flop_formula(FORWARD.overloadpacket)
def _forward_flops(*shapes: Any, out_shape: Sequence[int]) -> int:
    return pass_flops(shapes[1], shapes[0] if shapes[6] else out_shape)


@register_flop_formula(BACKWARD.overloadpacket)
def _backward_flops(*shapes: Any, out_shape: object) -> int:
    return sum(shapes[9][:2]) * pass_flops(shapes[2], shapes[1] if shapes[6] else shapes[0])
