"""The operator `cutlass_conv::narrow_convolution`, and its forms with more arguments."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from cutlass_conv.generator.arch import Arch
from cutlass_conv.kernels.int8_fp8.routes import (
    Quantized,
    packing,
    why_no_int8_fp8_kernel,
)
from cutlass_conv.ops.autograd import differentiable
from cutlass_conv.ops.convolution import pass_flops
from cutlass_conv.ops.geometry import (
    check_shape,
    empty_result,
    geometry_of,
    is_channels_last,
    make_problem,
    output_shape,
)
from cutlass_conv.ops.operator import (
    DTYPES,
    LIBRARY,
    Call,
    Operator,
    operand_view,
    output_view,
    view_of,
)
from cutlass_conv.ops.routing import autocast, register_autocast
from cutlass_conv.planning.request import Epilogue, Task
from cutlass_conv.planning.views import View
from cutlass_conv.problem import DType, Pass
from cutlass_conv.quant.inference.encoding import ENCODINGS, STORED_AS, convolve_in_torch

WINDOW = "int[] stride, int[] padding, int[] dilation, int[] extra_padding, int groups"
# What a tensor core may lose as it adds 128 fp8 products in its short adders. In the simulator's
# model of those, terms of one sign lose about 2^-10.
_FP8_SUM_ERROR = 2**-8


class OnCodes(Operator):
    """An operator whose first tensors are the input, the packed weight, their scales and a bias.

    An `input_offset` may follow, which is subtracted from a floating-point input before it is
    rounded. The padding stays code 0.
    """

    takes_codes = True

    def checked_shape(self, call: Call, channels: int) -> tuple[int, ...]:
        """That of the result."""
        input, codes = call.input, call.codes
        weight = torch.empty(weight_shape(codes.shape, channels, call.groups), device="meta")
        shape = output_shape(input, weight, geometry_of(call))
        width = packing(channels, int(shape[1]), call.groups).padded
        sizes = (*codes.shape[:-1], width), (), shape[1:2], shape[1:2], ()
        given = zip(call._fields[1 : self.tensors], call[1:], sizes, strict=False)
        for name, tensor, size in given:
            check_shape(name, tensor, size, weight)
            dtypes = tuple(STORED_AS) if name == "codes" else (torch.float32,)
            if tensor is not None and (tensor.dtype not in dtypes or tensor.device != input.device):
                raise RuntimeError(
                    f"expected {name} to be {' or '.join(map(str, dtypes))} on the input's device "
                    f"({input.device}), but got {tensor.dtype} on {tensor.device}"
                )
        return shape

    def task(self, call: Call, shape: Sequence[int], y: View) -> Task:
        """The convolution with its scales and bias, for a result of `shape`."""
        encoding, size = STORED_AS[call.codes.dtype], call.input.shape
        weight = weight_shape(call.codes.shape, size[1], call.groups)
        problem = make_problem(size, weight, shape, geometry_of(call), encoding.kernel_type)
        w = view_of("weight", call._fields.index("codes"), call.codes.movedim(-1, 1))
        x, _, input_scale, scale, bias = (operand_view(call, name) for name in call._fields[:5])
        offset = operand_view(call, "input_offset") if "input_offset" in call._fields else None
        arithmetic = Quantized(input_scale, offset)
        return Task(Pass.FPROP, problem, x, w, y, Epilogue(scale, bias), arithmetic=arithmetic)

    def dequantized(self, call: Call, dtype: torch.dtype) -> Tensor:
        """What that task gives, on PyTorch."""
        input, codes, input_scale, scale, bias = call[:5]
        tensors = input, codes, input_scale, scale, bias, getattr(call, "input_offset", None)
        return convolve_in_torch(*tensors, geometry_of(call), dtype)

    def why_no_kernel(self, task: Task, arch: Arch) -> str | None:
        # Imitating the format in float64 would be far slower than the model that was quantized.
        next(one for one in ENCODINGS if one.kernel_type is task.problem.dtype).check_arch(arch)
        if any(view.dtype is DType.F64 for view in (task.x, task.y, *task.beside_output)):
            return "the 8-bit kernels take no torch.float64 input"
        return why_no_int8_fp8_kernel(task.problem)

    def sum_error(self, call: Call) -> float:
        return 0.0 if call.codes.dtype is torch.int8 else _FP8_SUM_ERROR


class Int8Fp8Convolution(OnCodes):
    """`codes` is a packed weight for `channels` inputs, whose float form was `channels_last`."""

    name = "narrow_convolution"
    schema = (
        "(Tensor input, Tensor codes, Tensor input_scale, Tensor weight_scale, Tensor? bias, "
        f"{WINDOW}, int channels, bool channels_last, str target) -> Tensor"
    )
    settings = "codes", "input_scale", "weight_scale"

    def outputs(self, device: torch.device | str, call: Call) -> Sequence[Tensor]:
        input, shape = call.input, self.checked_shape(call, call.channels)
        if input.dtype not in DTYPES:
            raise RuntimeError(
                f"an 8-bit layer quantizes its own input, and expected one in floating point, but "
                f"got {input.dtype} {list(input.shape)}"
            )
        # In one dimension the weight alone decides.
        follows_input = input.dim() > 3 and is_channels_last(input, input)
        channels_last = (call.channels_last and shape[0] != 0) or follows_input
        return [empty_result(input, shape, channels_last, device)]

    def tasks(self, arch: Arch, call: Call, outputs: Sequence[Tensor]) -> Sequence[Task]:
        return [self.task(call, outputs[0].shape, output_view(call, "output", outputs))]

    def fall_back(self, call: Call) -> Sequence[Tensor]:
        return [self.dequantized(call, call.input.dtype)]

    def reference(self, call: Call) -> Sequence[Tensor]:
        return self.fall_back(call)

    def judge(self, found: Tensor, call: Call) -> tuple[float, float]:
        """The worst error of `found`, as a share of the largest right value, and its limit."""
        wanted = self.fall_back(call)[0].double()
        is_right = (found == wanted) | (found.isnan() & wanted.isnan())
        errors = (found - wanted).abs() / wanted.nan_to_num(0, 0, 0).abs().max()
        error = errors.nan_to_num(math.inf, math.inf).masked_fill(is_right, 0).max().item()
        limit = self.sum_error(call)
        return error, limit and limit + torch.finfo(found.dtype).eps


class OffsetConvolution(Int8Fp8Convolution):
    """The same with an `input_offset`, for which exported programs of the first have no place."""

    name = "offset_convolution"
    schema = Int8Fp8Convolution.schema.replace("bias, ", "bias, Tensor? input_offset, ")


class RangedConvolution(OffsetConvolution):
    """The same. It only carries what `NarrowConv.keep_range` noted into a graph, for `fuse`."""

    name = "ranged_convolution"
    schema = OffsetConvolution.schema.replace(
        "offset, ", "offset, Tensor sum_range, str ranged_at, "
    )


def weight_shape(codes: Sequence[int], channels: int, groups: int) -> tuple[int, ...]:
    """PyTorch's shape for a packed weight, whose layer has so many input channels."""
    return codes[0], channels // groups, *codes[1:-1]


def _refuse(*_: object) -> NoReturn:
    raise RuntimeError(
        "int8 and fp8 layers are for inference and have no derivatives. Train the original model, "
        "or one of quant.QuantConv2d layers, and call quant.calibrate on the result."
    )


# torch.compile traces a backward pass that may never run, so the refusal is an operator too.
LIBRARY.define("narrow_convolution_backward(Tensor grad, SymInt[] input_size) -> Tensor")
LIBRARY.impl("narrow_convolution_backward", _refuse, "CompositeExplicitAutograd")
_BACKWARD = torch.ops.cutlass_conv.narrow_convolution_backward.default
torch.library.register_fake(_BACKWARD, lambda grad, size: grad.new_empty(size), lib=LIBRARY)


def _save(ctx: Any, call: Call, output: Tensor) -> None:
    ctx.input_size, ctx.others = call.input.shape, len(call) - 1


def _backward(ctx: Any, grad: Tensor) -> tuple:
    return _BACKWARD(grad, ctx.input_size), *[None] * ctx.others


def _for_inference(op: Any) -> Callable[..., Tensor]:
    register_autocast(op, lambda input, *rest: autocast(input) + rest)
    return differentiable(op, _save, _backward, _refuse)


INT8_FP8, OFFSET, RANGED = Int8Fp8Convolution().op, OffsetConvolution().op, RangedConvolution().op
narrow_convolution, offset_convolution = _for_inference(INT8_FP8), _for_inference(OFFSET)


@register_flop_formula([op.overloadpacket for op in (INT8_FP8, OFFSET, RANGED)])
def _flops(_: Any, codes: Sequence[int], *rest: Any, out_shape: Sequence[int]) -> int:
    groups, channels = rest[-4:-2]
    return pass_flops(weight_shape(codes, channels, groups), out_shape)
