"""The operator `cutlass_conv::quantized_convolution_step`, which fused int8 and fp8 graphs run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from cutlass_conv.generator.arch import Arch
from cutlass_conv.ops.convolution import pass_flops
from cutlass_conv.ops.epilogues.rules import evaluate
from cutlass_conv.ops.fused import ACTIVATIONS
from cutlass_conv.ops.geometry import check_shape
from cutlass_conv.ops.operator import Call
from cutlass_conv.ops.steps import step
from cutlass_conv.planning.request import Task
from cutlass_conv.problem import Activation
from cutlass_conv.quant.inference.convolution import WINDOW, OnCodes, weight_shape
from cutlass_conv.quant.inference.encoding import STORED_AS


class QuantizedConvolutionStep(OnCodes, step.Step):
    """expression(activation(sums * (input_scale * scale) + bias), *operands), in fp32.

    `sums` is the convolution of the input's codes with `codes`, a weight that `encoding.pack` has
    packed. A floating-point input is first divided by `input_scale` and rounded, in a launch of its
    own. An input of the weight's 8-bit type is already codes, and needs no `input_scale`. It is
    read in place if it is channels-last, with a multiple of 16 channels in each packed group.

    `input_scale` and `input_offset` have no dimensions, `scale` and `bias` have a value for each
    output channel, and all are fp32. `extra_padding` is what the end of each axis has beyond
    `padding`. Each operand and each out may be fp16, bf16, fp32, int8 or fp8, as `Step` describes.
    """

    name = "quantized_convolution_step"
    schema = (
        "(Tensor input, Tensor codes, Tensor? input_scale, Tensor scale, Tensor? bias, "
        f"Tensor? input_offset, {step.OPERANDS}, {step.OUTS}, {WINDOW}, str activation, "
        f"float negative_slope, {step.EXPRESSION}, str target) -> ()"
    )
    settings = "codes", "input_scale", "scale"

    def outputs(self, device: torch.device | str, call: Call) -> Sequence[Tensor]:
        dtype = call.input.dtype
        if dtype is not STORED_AS[call.codes.dtype].dtype and (
            call.input_scale is None or dtype.itemsize == 1 or not dtype.is_floating_point
        ):
            raise RuntimeError(
                f"expected an input of {STORED_AS[call.codes.dtype].dtype} codes, or one in "
                f"floating point with an input_scale, but got {dtype}"
            )
        shape = self.checked_shape(call, call.input.shape[1])
        for out in self.written(call):
            check_shape("out", out, shape, call.codes)
        return []

    def tasks(self, arch: Arch, call: Call, outputs: Sequence[Tensor]) -> Sequence[Task]:
        if not call.out.numel():
            return []
        out, *more = step.out_views(call)
        task = self.task(call, call.out.shape, out)
        epilogue = replace(
            task.epilogue,
            activation=Activation(call.activation),
            slope=call.negative_slope,
            function=step.expression_of(call) if call.expression else None,
            operands=step.operand_views(call),
            constants=tuple(call.constants),
        )
        return [replace(task, epilogue=epilogue, more_outputs=tuple(more))]

    def by_torch(self, call: Call) -> Sequence[Tensor]:
        y = self.dequantized(call, torch.float32)
        y = ACTIVATIONS[call.activation].value(y, call.negative_slope)
        return evaluate(step.expression_of(call), y, step.operands_of(call), call.constants)

    def reference(self, call: Call) -> Sequence[Tensor]:
        """The definition is in fp32."""
        return step.as_stored(self.by_torch(call), self.written(call))


QUANTIZED_CONVOLUTION_STEP = QuantizedConvolutionStep()


@register_flop_formula(QUANTIZED_CONVOLUTION_STEP.op.overloadpacket)
def _flops(*shapes: Any, out_shape: None) -> int:
    call = QUANTIZED_CONVOLUTION_STEP.named(*shapes)
    return pass_flops(weight_shape(call.codes, call.input[1], call.groups), call.out)
