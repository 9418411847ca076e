"""`fused_conv2d`: a convolution with its scale, bias, residual and activation, in one launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import handle_torch_function, has_torch_function_variadic
from torch.utils.flop_counter import register_flop_formula

from cutlass_conv.generator.arch import Arch
from cutlass_conv.ops.autograd import convolve, differentiable, gradients, total
from cutlass_conv.ops.context import current_target
from cutlass_conv.ops.convolution import as_aten_wants, pass_flops, problem_of
from cutlass_conv.ops.geometry import (
    Geometry,
    check_alike,
    check_shape,
    empty_result,
    is_channels_last,
    output_shape,
)
from cutlass_conv.ops.operator import Operator, view_of
from cutlass_conv.ops.routing import (
    Ints,
    autocast,
    check_tensors,
    integer,
    integers,
    register_autocast,
    route,
)
from cutlass_conv.planning.request import Epilogue, Request, Task
from cutlass_conv.problem import Activation, Pass, named_padding

_ATEN = torch.ops.aten


class _Function(NamedTuple):
    """An activation in PyTorch: `value(x, slope)`, and `chain(grad, x, slope)` for derivatives."""

    value: Callable[[Tensor, float], Tensor]
    chain: Callable[[Tensor, Tensor, float], Tensor]


def _silu_chain(grad: Tensor, x: Tensor, _: float) -> Tensor:
    if not torch.is_grad_enabled():
        return _ATEN.silu_backward(grad, x)
    gate = x.sigmoid()  # aten's one-pass form has no derivative of its own
    return grad * gate * (1 + x * (1 - gate))


ACTIVATIONS = {
    "none": _Function(lambda x, _: x, lambda g, x, _: g),
    "relu": _Function(lambda x, _: F.relu(x), lambda g, x, _: _ATEN.threshold_backward(g, x, 0)),
    "relu6": _Function(
        lambda x, _: F.relu6(x), lambda g, x, _: _ATEN.hardtanh_backward(g, x, 0, 6)
    ),
    "leaky_relu": _Function(
        F.leaky_relu, lambda g, x, s: _ATEN.leaky_relu_backward(g, x, s, False)
    ),
    "silu": _Function(lambda x, _: F.silu(x), _silu_chain),
    "gelu": _Function(lambda x, _: F.gelu(x), lambda g, x, _: _ATEN.gelu_backward(g, x)),
    "hardswish": _Function(
        lambda x, _: F.hardswish(x), lambda g, x, _: _ATEN.hardswish_backward(g, x)
    ),
}


def fused_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    scale: Tensor | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """`activation(conv2d(input, weight) * scale + bias + residual)`, rounded once.

    `scale` and `bias` hold one value for each output channel, in the input's type or in float32.
    `residual` has the output's shape and type. `activation` is "relu", "relu6", "leaky_relu",
    "silu", "gelu" or "hardswish". The result is differentiable in all five tensors.

    >>> x, weight = torch.ones(1, 2, 1, 1), torch.ones(2, 2, 1, 1)
    >>> fused_conv2d(x, weight, scale=torch.tensor([3.0, -3.0]), residual=x, activation="relu")
    ... # doctest: +ELLIPSIS
    tensor([[[[7.]],...[[0.]]]])
    """
    tensors = input, weight, scale, bias, residual
    if has_torch_function_variadic(*tensors):
        args = input, weight, bias, stride, padding, dilation, groups
        named: dict[str, Any] = {"scale": scale, "residual": residual, "activation": activation}
        return handle_torch_function(
            fused_conv2d, tensors, *args, **named, negative_slope=negative_slope
        )
    check_tensors("fused_conv2d", input, weight, bias)
    for name, value in (("scale", scale), ("residual", residual)):
        if value is not None and not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor or None, got {type(value).__name__}")
    if not isinstance(negative_slope, (int, float)):
        raise TypeError(f"negative_slope must be a number, got {type(negative_slope).__name__}")
    activation = "none" if activation is None else activation
    _check_activation(activation)
    if weight.dim() != 4 or input.dim() not in (3, 4):
        raise RuntimeError(
            "expected 3D (unbatched) or 4D (batched) input and a 4D weight, but got input "
            f"{list(input.shape)} and weight {list(weight.shape)}"
        )
    window = window_of(weight.shape[2:], stride, padding, dilation)
    settings = *window, integer(groups, "groups"), activation, float(negative_slope), None, ()
    if input.dim() == 4:
        return run_fused(*tensors, *settings)
    batch = None if residual is None else residual.unsqueeze(0)
    return run_fused(input.unsqueeze(0), weight, scale, bias, batch, *settings).squeeze(0)


def window_of(
    taps: Sequence[int], stride: Ints, padding: Ints | str, dilation: Ints
) -> tuple[tuple[int, ...], ...]:
    """Stride, padding, dilation and the extra padding after the input, each for both axes."""
    strides, dilations = integers(stride, "stride", 2), integers(dilation, "dilation", 2)
    if not isinstance(padding, str):
        return strides, integers(padding, "padding", 2), dilations, (0, 0)
    before, after = named_padding(padding, [int(n) for n in taps], strides, dilations)
    return strides, before, dilations, (after[0] - before[0], after[1] - before[1])


def run_fused(*args: Any) -> Tensor:
    """The operator with all its arguments but the last, on a kernel or else on PyTorch."""
    if torch._C._is_any_autocast_enabled():
        args = _autocast(args)
    if (target := route(args[0], args[1])) is not None:
        return _fused(*args, target)
    _checked_shape(args)
    is_narrow = args[0].is_cpu and args[0].dtype is not _wide(args[0])
    result = _rounded_once(args) if is_narrow else _by_torch(args)
    if args[12] is None:
        return result
    layout = torch.channels_last if args[12] else torch.contiguous_format
    return result.contiguous(memory_format=layout)


class Fused(Operator):
    """`channels_last` sets the output's format. With None it is that of a plain convolution.

    `diagonal` is empty, or the C and K of each block of a block-diagonal weight from `fuse`.
    """

    name = "fused_convolution"
    schema = (
        "(Tensor input, Tensor weight, Tensor? scale, Tensor? bias, Tensor? residual, "
        "int[] stride, int[] padding, int[] dilation, int[] extra_padding, int groups, "
        "str activation, float negative_slope, bool? channels_last, int[] diagonal, str target)"
        " -> Tensor"
    )
    tensors = 5

    def outputs(self, device: torch.device | str, *args: Any) -> Sequence[Tensor]:
        shape = _checked_shape(args)
        channels_last = is_channels_last(args[0], args[1]) if args[12] is None else args[12]
        return [empty_result(args[0], shape, channels_last, device)]

    def request(self, arch: Arch, outputs: Sequence[Tensor], *args: Any) -> Request:
        scale, bias, residual = (
            None if args[slot] is None else view_of(name, slot, args[slot])
            for slot, name in enumerate(("scale", "bias", "residual"), 2)
        )
        epilogue = Epilogue(scale, bias, residual, Activation[args[10].upper()], args[11])
        problem = problem_of(args[0], args[1], outputs[0], _geometry(args), arch)
        x, w = view_of("input", 0, args[0]), view_of("weight", 1, args[1])
        y = view_of("output", 5, outputs[0])
        diagonal = (args[13][0], args[13][1]) if args[13] else None
        return Request((Task(Pass.FPROP, problem, x, w, y, epilogue, diagonal),), slots=6)

    def fall_back(self, *args: Any) -> Sequence[Tensor]:
        return [_by_torch(args)]


def _geometry(args: Sequence[Any]) -> Geometry:
    return Geometry(args[5], args[6], args[7], False, args[8], args[9])


def _check_activation(name: object) -> None:
    if not isinstance(name, str) or name not in ACTIVATIONS:
        names = ", ".join(repr(known) for known in ACTIVATIONS if known != "none")
        raise ValueError(f"activation must be None or one of {names}, got {name!r}")


def _checked_shape(args: Sequence[Any]) -> tuple[int, ...]:
    input, weight, scale, bias, residual = args[:5]
    _check_activation(args[10])
    shape = output_shape(input, weight, _geometry(args))
    check_shape("residual", residual, shape, weight)
    check_alike(input, weight=weight, residual=residual)
    if block := args[13]:
        count, rest = divmod(weight.shape[0] // args[9], max(block[-1], 1))
        if len(block) != 2 or min(block) < 1 or rest or count * block[0] > weight.shape[1]:
            raise RuntimeError(
                f"blocks of {list(block)} do not tile a weight of {list(weight.shape)}"
            )
    for name, vector in (("scale", scale), ("bias", bias)):
        check_shape(name, vector, shape[1:2], weight)
        if vector is not None and (vector.dtype, vector.device) != (_wide(input), input.device):
            check_alike(input, **{name: vector})
    return shape


def _wide(tensor: Tensor) -> torch.dtype:
    """The type in which the epilogue works."""
    return torch.float32 if tensor.dtype in (torch.float16, torch.bfloat16) else tensor.dtype


def _autocast(args: Sequence[Any]) -> tuple:
    """Scale and bias keep their precision, since the epilogue can use it."""
    input, weight, residual = autocast(args[0], args[1], args[4])
    if input.device.type == "meta" or not torch.is_autocast_enabled(input.device.type):
        return tuple(args)
    scale, bias = (v if v is None or v.dtype == input.dtype else v.to(_wide(v)) for v in args[2:4])
    return input, weight, scale, bias, residual, *args[5:]


def _per_channel(vector: Tensor | None) -> Any:
    return None if vector is None else vector[:, None, None]


def _before_activation(sums: Tensor, scale: Any, bias: Any, residual: Any) -> Any:
    wide = sums.to(_wide(sums))
    return total(
        wide if scale is None else wide * _per_channel(scale), _per_channel(bias), residual
    )


def _by_torch(args: Sequence[Any]) -> Tensor:
    input, geometry = as_aten_wants(args[0], _geometry(args))
    sums = _ATEN.convolution(input, args[1], None, *geometry)
    return (
        ACTIVATIONS[args[10]].value(_before_activation(sums, *args[2:5]), args[11]).to(sums.dtype)
    )


def _rounded_once(args: Sequence[Any]) -> Tensor:
    """As in the kernels, a sum may be beyond the 16-bit type until it has been scaled."""
    with torch.autocast("cpu", enabled=False):
        return _by_torch((args[0].float(), args[1].float(), *args[2:])).to(args[0].dtype)


def _save(ctx: Any, args: tuple, output: Tensor) -> None:
    """No tensor is made just to be kept. What the output cannot tell is recomputed."""
    input, weight, scale, bias, residual = args[:5]
    ctx.geometry, ctx.target = _geometry(args), args[-1] or current_target()
    ctx.activation, ctx.slope = args[10:12]
    ctx.bias_type = None if bias is None else bias.dtype
    is_told = args[10] in ("relu", "relu6") or (args[10] == "leaky_relu" and args[11] >= 0)
    ctx.recomputes = not is_told and args[10] != "none"
    addends = (bias, residual) if ctx.recomputes else (None, None)
    tensors = input, weight, scale, *addends, output if is_told else None
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)


def _chained(ctx: Any, saved: tuple, grad: Tensor, sums: Tensor | None) -> Tensor:
    """`grad` times the activation's derivative."""
    point = saved[5]
    if ctx.recomputes and sums is not None:
        point = _before_activation(sums, *saved[2:5]).to(grad.dtype)
    elif ctx.recomputes:
        stride, padding, dilation, _, extra, groups = ctx.geometry
        point = _fused(
            *saved[:5], stride, padding, dilation, extra, groups, "none", 0.0, None, (), ctx.target
        )
    return ACTIVATIONS[ctx.activation].chain(grad, point, ctx.slope)


def _backward(ctx: Any, grad: Any) -> tuple:
    if grad is None:
        return (None,) * 15
    saved, needs = ctx.saved_tensors, ctx.needs_input_grad
    x, w, scale = saved[:3]
    sums: Any = convolve(x, w, None, *ctx.geometry, ctx.target) if needs[2] else None
    grad = _chained(ctx, saved, grad, sums)
    for_scale = for_bias = for_x = for_w = None
    if needs[2]:
        for_scale = (grad.to(_wide(grad)) * sums).sum((0, 2, 3)).to(scale.dtype)
    if needs[3]:
        for_bias = grad.sum((0, 2, 3), dtype=_wide(grad)).to(ctx.bias_type)
    if needs[0] or needs[1]:
        scaled = grad if scale is None else (grad * _per_channel(scale)).to(grad.dtype)
        for_x, for_w, _ = gradients(scaled, x, w, ctx.geometry, (*needs[:2], False), ctx.target)
    return for_x, for_w, for_scale, for_bias, grad if needs[4] else None, *[None] * 10


def _jvp(ctx: Any, *tangents: Any) -> Tensor:
    saved, (dx, dw, dscale, dbias, dresidual) = ctx.saved_tensors, tangents[:5]
    x, w, scale = saved[:3]

    def conv(a: Tensor | None, b: Tensor | None) -> Any:
        return None if a is None or b is None else convolve(a, b, None, *ctx.geometry, ctx.target)

    sums = conv(x, w)
    moved = total(torch.zeros_like(sums), conv(dx, w), conv(x, dw))
    assert moved is not None
    change = _before_activation(moved, scale, dbias, dresidual)
    if dscale is not None:
        change = change + sums * _per_channel(dscale)
    return _chained(ctx, saved, change.to(sums.dtype), sums)


FUSED = Fused().op
register_flop_formula(FUSED.overloadpacket)(lambda _, w, *rest, out_shape: pass_flops(w, out_shape))
_fused = differentiable(FUSED, _save, _backward, _jvp)
register_autocast(FUSED, _autocast)
