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
    geometry_of,
    is_channels_last,
    make_problem,
    memory_format,
    output_shape,
)
from cutlass_conv.ops.operator import (
    OPERATORS,
    Call,
    Operator,
    math_type,
    operand_view,
    output_view,
)
from cutlass_conv.planning.request import AnyTask, BiasGradient, Epilogue, Task
from cutlass_conv.problem import Pass, Problem

GEOMETRY = (
    "int[] stride, int[] padding, int[] dilation, bool transposed, int[] output_padding, int groups"
)


class Forward(Operator):
    name = "convolution"
    schema = f"(Tensor input, Tensor weight, Tensor? bias, {GEOMETRY}, str target) -> Tensor"

    def outputs(self, device: torch.device | str, call: Call) -> Sequence[Tensor]:
        input, weight = call.input, call.weight
        shape = output_shape(input, weight, geometry_of(call))
        check_shape("bias", call.bias, shape[1:2], weight)
        check_alike(input, weight=weight, bias=call.bias)
        return [empty_result(input, shape, is_channels_last(input, weight), device)]

    def tasks(self, arch: Arch, call: Call, outputs: Sequence[Tensor]) -> Sequence[AnyTask]:
        problem = problem_of(call, outputs[0], arch)
        source, w = operand_view(call, "input"), operand_view(call, "weight")
        result = output_view(call, "output", outputs)
        epilogue = Epilogue(bias=operand_view(call, "bias"))
        if call.transposed:
            return [Task(Pass.DGRAD, problem, result, w, source, epilogue)]
        return [Task(Pass.FPROP, problem, source, w, result, epilogue)]

    def fall_back(self, call: Call) -> Sequence[Tensor]:
        input, geometry = as_aten_wants(call.input, geometry_of(call))
        return [torch.ops.aten.convolution(input, call.weight, call.bias, *geometry)]

    def _fake(self, *args: Any) -> Any:
        """A compiler comes here before it runs its passes."""
        from cutlass_conv.ops.inductor import join_inductor

        join_inductor()
        return super()._fake(*args)


class Backward(Operator):
    """A gradient that `output_mask` leaves out comes back with no elements."""

    name = "convolution_backward"
    schema = (
        f"(Tensor grad_output, Tensor input, Tensor weight, {GEOMETRY}, bool[3] output_mask, "
        "str target) -> (Tensor, Tensor, Tensor)"
    )

    def outputs(self, device: torch.device | str, call: Call) -> Sequence[Tensor]:
        input, weight, mask = call.input, call.weight, call.output_mask
        shape = output_shape(input, weight, geometry_of(call))
        check_shape("grad_output", call.grad_output, shape, weight)
        check_alike(input, weight=weight, grad_output=call.grad_output)
        channels_last = is_channels_last(input, weight)
        dx = empty_result(input, input.shape, channels_last, device) if mask[0] else None
        dw = _empty_weight_gradient(weight, channels_last, device) if mask[1] else None
        db = torch.empty(shape[1], dtype=input.dtype, device=device) if mask[2] else None
        return [
            torch.empty(0, dtype=input.dtype, device=device) if t is None else t
            for t in (dx, dw, db)
        ]

    def tasks(self, arch: Arch, call: Call, outputs: Sequence[Tensor]) -> Sequence[AnyTask]:
        problem, mask = problem_of(call, call.grad_output, arch), call.output_mask
        dy, x = operand_view(call, "grad_output"), operand_view(call, "input")
        tasks: list[AnyTask] = []
        if mask[0]:
            dx, w = output_view(call, "grad_input", outputs), operand_view(call, "weight")
            if call.transposed:
                tasks.append(Task(Pass.FPROP, problem, dy, w, dx))
            else:
                tasks.append(Task(Pass.DGRAD, problem, dx, w, dy))
        db = output_view(call, "grad_bias", outputs, 2) if mask[2] else None
        if mask[1]:
            dw = output_view(call, "grad_weight", outputs, 1)
            if call.transposed:
                tasks.append(Task(Pass.WGRAD, problem, dy, dw, x, bias_gradient=db, sums_x=True))
            else:
                tasks.append(Task(Pass.WGRAD, problem, x, dw, dy, bias_gradient=db))
        if db:
            tasks.append(BiasGradient(dy, db))
        return tasks

    def fall_back(self, call: Call) -> Sequence[Tensor | None]:
        input, geometry = as_aten_wants(call.input, geometry_of(call))
        grad, backward = call.grad_output, torch.ops.aten.convolution_backward
        dx, dw, db = backward(
            grad, input, call.weight, [grad.shape[1]], *geometry, call.output_mask
        )
        return None if dx is None else dx[tuple(map(slice, call.input.shape))], dw, db


def problem_of(call: Call, output: Tensor, arch: Arch) -> Problem:
    geometry = geometry_of(call)
    x, y = (output, call.input) if geometry.transposed else (call.input, output)
    return make_problem(x.shape, call.weight.shape, y.shape, geometry, math_type(x.dtype, arch))


def _empty_weight_gradient(
    weight: Tensor, channels_last: bool, device: torch.device | str
) -> Tensor:
    """A 1x1 weight is in both formats at once, and DDP wants exactly the strides that it has."""
    full = weight if weight.dim() > 3 else weight.unsqueeze(2)
    if full.is_contiguous(memory_format=memory_format(full.dim(), channels_last)):
        return torch.empty_strided(weight.shape, weight.stride(), dtype=weight.dtype, device=device)
    return empty_result(weight, weight.shape, channels_last, device)


def as_aten_wants(input: Tensor, geometry: Geometry) -> tuple[Tensor, Geometry]:
    """aten pads both sides alike, so what one side has more has to be made."""
    if geometry.transposed or not any(geometry.output_padding):
        return input, geometry
    extras = geometry.output_padding
    sides = [max(0, side) for extra in reversed(extras) for side in (-extra, extra)]
    padding = [pad + min(0, extra) for pad, extra in zip(geometry.padding, extras, strict=True)]
    return F.pad(input, sides), geometry._replace(padding=padding, output_padding=[0] * len(extras))


FORWARD = Forward().op
BACKWARD = Backward().op


def pass_flops(weight: Sequence[int], y: Sequence[int]) -> int:
    return 2 * math.prod(y) * math.prod(weight[1:])


@register_flop_formula(FORWARD.overloadpacket)
def _forward_flops(*shapes: Any, out_shape: Sequence[int]) -> int:
    call = OPERATORS[FORWARD].named(*shapes)
    return pass_flops(call.weight, call.input if call.transposed else out_shape)


@register_flop_formula(BACKWARD.overloadpacket)
def _backward_flops(*shapes: Any, out_shape: object) -> int:
    call = OPERATORS[BACKWARD].named(*shapes)
    y = call.input if call.transposed else call.grad_output
    return sum(call.output_mask[:2]) * pass_flops(call.weight, y)
