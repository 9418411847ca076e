"""The operator `cutlass_conv::convolution_step`: any convolution, and all that it takes over."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from cutlass_conv.generator.arch import Arch
from cutlass_conv.ops.convolution import GEOMETRY, as_aten_wants, pass_flops, problem_of
from cutlass_conv.ops.epilogues.rules import evaluate
from cutlass_conv.ops.fused import ACTIVATIONS, before_activation, wide_type
from cutlass_conv.ops.geometry import geometry_of
from cutlass_conv.ops.operator import Call, operand_view
from cutlass_conv.ops.steps import statistics, step
from cutlass_conv.planning.request import Epilogue, Shortcut, Task
from cutlass_conv.problem import Activation, Pass


class ConvolutionStep(step.Step):
    """expression(activation(convolution * scale + bias + residual), *operands).

    In place of a residual it can add the pointwise convolution of `shortcut`, which has the pixels
    of `out`, times `shortcut_scale`. It can take the `statistics` of `out`, and `norm_operand` then
    says which operand, if not -1, is their `norm_input` too. A dense weight may have more channels
    than the input, which must be zeros. `diagonal` is empty, or the C and K of each block of a
    block-diagonal weight.
    """

    name = "convolution_step"
    schema = (
        "(Tensor input, Tensor weight, Tensor? scale, Tensor? bias, Tensor? residual, "
        f"Tensor? shortcut, Tensor? shortcut_weight, Tensor? shortcut_scale, {step.OPERANDS}, "
        f"{step.OUTS}, {statistics.TENSORS}, {GEOMETRY}, int[] diagonal, str activation, "
        f"float negative_slope, {step.EXPRESSION}, {statistics.SETTINGS}, int norm_operand, "
        "str target) -> ()"
    )

    def tasks(self, arch: Arch, call: Call, outputs: Sequence[Tensor]) -> Sequence[Task]:
        if not call.out.numel():
            return []
        source, w, scale, bias, residual = (operand_view(call, name) for name in call._fields[:5])
        out, *more = step.out_views(call)
        epilogue = Epilogue(
            scale,
            bias,
            residual,
            Activation(call.activation),
            call.negative_slope,
            step.expression_of(call) if call.expression else None,
            step.operand_views(call),
            tuple(call.constants),
        )
        rest: dict[str, Any] = {
            "more_outputs": tuple(more),
            "diagonal": tuple(call.diagonal) or None,
        }
        if call.moments is not None:
            rest["moments"] = statistics.request_of(call, call.out.shape)
        if call.norm_operand >= 0:
            rest["moments"] = replace(rest["moments"], input=epilogue.operands[call.norm_operand])
        if call.shortcut is not None:
            x, other, scale = (operand_view(call, name) for name in call._fields[5:8])
            ends = ((sizes[0], sizes[-1]) for sizes in (other.shape, other.strides))
            rest["shortcut"] = Shortcut(x, other.restrided(*ends), scale)
        problem = problem_of(call, call.out, arch)
        if call.transposed:
            return [Task(Pass.DGRAD, problem, out, w, source, epilogue, **rest)]
        if w.shape[-1] > problem.c_per_group:
            rest["padded_w"], w = w, w.narrow(-1, 0, problem.c)
        return [Task(Pass.FPROP, problem, source, w, out, epilogue, **rest)]

    def by_torch(self, call: Call) -> Sequence[Tensor]:
        input, geometry = as_aten_wants(call.input, geometry_of(call))
        weight = call.weight if call.transposed else call.weight[:, : input.shape[1] // call.groups]
        residual = call.residual
        if call.shortcut is not None:
            ones, zeros = ([n] * (input.dim() - 2) for n in (1, 0))
            other = _sums(call.shortcut, call.shortcut_weight, ones, zeros, ones, False, zeros, 1)
            residual = before_activation(other, call.shortcut_scale, None, None)
        y = before_activation(_sums(input, weight, *geometry), call.scale, call.bias, residual)
        y = ACTIVATIONS[call.activation].value(y, call.negative_slope)
        results = evaluate(step.expression_of(call), y, step.operands_of(call), call.constants)
        if call.moments is not None:
            results += statistics.by_torch(call, results[0].to(call.out.dtype))
        return results


def _sums(input: Tensor, weight: Tensor, *geometry: Any) -> Tensor:
    """On the CPU they are not rounded, as in the kernels."""
    dtype = wide_type(input) if input.is_cpu else input.dtype
    return torch.ops.aten.convolution(input.to(dtype), weight.to(dtype), None, *geometry)


CONVOLUTION_STEP = ConvolutionStep()


@register_flop_formula(CONVOLUTION_STEP.op.overloadpacket)
def _flops(*shapes: Any, out_shape: None) -> int:
    call = CONVOLUTION_STEP.named(*shapes)
    shortcut = pass_flops(call.shortcut_weight, call.out) if call.shortcut else 0
    return pass_flops(call.weight, call.input if call.transposed else call.out) + shortcut
