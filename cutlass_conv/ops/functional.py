"""The functions of `torch.nn.functional`, `torch.nn.grad` and aten, on our kernels."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import has_torch_function_variadic

from cutlass_conv.ops.autograd import convolve, gradients
from cutlass_conv.ops.convolution import FORWARD
from cutlass_conv.ops.routing import (
    Ints,
    autocast,
    check_tensors,
    integer,
    integers,
    register_autocast,
    route,
)
from cutlass_conv.ops.subclasses import Function, through_overrides
from cutlass_conv.problem import named_padding

_ATEN = torch.ops.aten

register_autocast(FORWARD, lambda x, w, bias, *rest: (*autocast(x, w, bias), *rest))


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv2d` on CUTLASS kernels.

    >>> x, weight = torch.randn(1, 8, 5, 5), torch.randn(16, 8, 3, 3)
    >>> conv2d(x, weight, padding=1).shape
    torch.Size([1, 16, 5, 5])
    """
    args: tuple = input, weight, bias, stride, padding, dilation, groups
    if has_torch_function_variadic(input, weight, bias):
        return through_overrides(conv2d, F.conv2d, args)
    check_tensors("conv2d", input, weight, bias)
    if (target := route(input, weight)) is None:
        return F.conv2d(*args)
    return _forward(2, target, *args)


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv1d`, run as a 2D convolution of height one.

    >>> conv1d(torch.randn(1, 8, 20), torch.randn(16, 8, 5)).shape
    torch.Size([1, 16, 16])
    """
    args: tuple = input, weight, bias, stride, padding, dilation, groups
    if has_torch_function_variadic(input, weight, bias):
        return through_overrides(conv1d, F.conv1d, args)
    check_tensors("conv1d", input, weight, bias)
    if (target := route(input, weight)) is None:
        return F.conv1d(*args)
    return _forward(1, target, input, _with_own_strides(weight), *args[2:])


def _with_own_strides(weight: Tensor) -> Tensor:
    """A depthwise weight that was squeezed and unsqueezed, as Mamba's is, has lost the one stride
    that says that it is channels-last. The parameter that it is a view of still has it."""
    if torch.compiler.is_compiling() or not weight._is_view():
        return weight
    base = weight._base
    if base is None or base.shape != weight.shape or base.dim() != 3 or base.shape[1] != 1:
        return weight
    return weight.squeeze(1).unsqueeze(2).transpose(1, 2) if base.stride(1) == 1 else weight


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv3d` on CUTLASS kernels.

    >>> conv3d(torch.randn(1, 8, 4, 5, 5), torch.randn(16, 8, 3, 3, 3), padding=(0, 1, 1)).shape
    torch.Size([1, 16, 2, 5, 5])
    """
    args: tuple = input, weight, bias, stride, padding, dilation, groups
    if has_torch_function_variadic(input, weight, bias):
        return through_overrides(conv3d, F.conv3d, args)
    check_tensors("conv3d", input, weight, bias)
    if (target := route(input, weight)) is None:
        return F.conv3d(*args)
    return _forward(3, target, *args)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """`torch.nn.functional.conv_transpose1d`, run on the dgrad kernels.

    >>> conv_transpose1d(torch.randn(1, 8, 5), torch.randn(8, 16, 4), stride=2, padding=1).shape
    torch.Size([1, 16, 10])
    """
    args = input, weight, bias, stride, padding, output_padding, groups, dilation
    return _transposed(1, conv_transpose1d, F.conv_transpose1d, args)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """`torch.nn.functional.conv_transpose2d`, run on the dgrad kernels.

    >>> conv_transpose2d(torch.randn(1, 8, 5, 5), torch.randn(8, 16, 2, 2), stride=2).shape
    torch.Size([1, 16, 10, 10])
    """
    args = input, weight, bias, stride, padding, output_padding, groups, dilation
    return _transposed(2, conv_transpose2d, F.conv_transpose2d, args)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """`torch.nn.functional.conv_transpose3d`, run on the dgrad kernels.

    >>> conv_transpose3d(torch.randn(1, 8, 2, 3, 3), torch.randn(8, 4, 2, 2, 2), stride=2).shape
    torch.Size([1, 4, 4, 6, 6])
    """
    args = input, weight, bias, stride, padding, output_padding, groups, dilation
    return _transposed(3, conv_transpose3d, F.conv_transpose3d, args)


def on_target(name: str, target: str, /, *args: Any, **kwargs: Any) -> Tensor:
    """One of the six functions above, on our operator whatever the tensors' device."""
    given = inspect.signature(globals()[name]).bind(*args, **kwargs)
    given.apply_defaults()
    return _forward(int(name[-2]), target, transposed="transpose" in name, **given.arguments)


def _transposed(axes: int, ours: Function, theirs: Function, args: tuple) -> Tensor:
    input, weight, bias, stride, padding, output_padding, groups, dilation = args
    if has_torch_function_variadic(input, weight, bias):
        return through_overrides(ours, theirs, args)
    check_tensors(f"conv_transpose{axes}d", input, weight, bias)
    if (target := route(input, weight)) is None:
        return theirs(*args)
    rest = stride, padding, dilation, groups, True, output_padding
    return _forward(axes, target, input, weight, bias, *rest)


def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    """`torch.ops.aten.convolution`. A list of one value applies to every axis.

    >>> x, weight = torch.randn(1, 8, 5, 5), torch.randn(16, 8, 3, 3)
    >>> convolution(x, weight, None, [1], [0], [1], False, [0], 1).shape
    torch.Size([1, 16, 3, 3])
    """
    rest = stride, padding, dilation, transposed, output_padding, groups
    if has_torch_function_variadic(input, weight, bias):
        return through_overrides(convolution, torch.convolution, (input, weight, bias, *rest))
    check_tensors("convolution", input, weight, bias)
    if (target := route(input, weight)) is None:
        return _ATEN.convolution(input, weight, bias, *rest)
    return convolve(*autocast(input, weight, bias), *_geometry(weight.dim() - 2, *rest), target)


def convolution_backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    bias_sizes: Sequence[int] | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    output_mask: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    """`torch.ops.aten.convolution_backward`: the gradients of input, weight and bias.

    Those that `output_mask` leaves out are not computed, and come back as None. `bias_sizes` is
    never needed, since the bias has one value for each channel of `grad_output`.

    >>> x, weight, dy = torch.randn(1, 8, 5, 5), torch.randn(16, 8, 3, 3), torch.randn(1, 16, 3, 3)
    >>> mask = [False, True, False]
    >>> convolution_backward(dy, x, weight, None, [1], [0], [1], False, [0], 1, mask)[1].shape
    torch.Size([16, 8, 3, 3])
    """
    check_tensors("convolution_backward", input, weight)
    check_tensors("convolution_backward", grad_output, weight)
    mask = tuple(bool(wanted) for wanted in output_mask)
    if len(mask) != 3:
        raise RuntimeError(f"expected 3 values in output_mask, got {list(output_mask)}")
    rest = stride, padding, dilation, transposed, output_padding, groups
    if (target := route(grad_output, weight)) is None:
        sizes = grad_output.shape[1:2] if bias_sizes is None else bias_sizes
        results = _ATEN.convolution_backward(grad_output, input, weight, sizes, *rest, mask)
        return tuple(result if kept else None for result, kept in zip(results, mask, strict=True))
    return gradients(grad_output, input, weight, _geometry(weight.dim() - 2, *rest), mask, target)


def conv2d_input(
    input_size: Sequence[int],
    weight: Tensor,
    grad_output: Tensor,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.grad.conv2d_input`: the dgrad pass.

    >>> conv2d_input((1, 8, 5, 5), torch.randn(16, 8, 3, 3), torch.randn(1, 16, 3, 3)).shape
    torch.Size([1, 8, 5, 5])
    """
    input = grad_output.new_empty((1,)).expand(input_size)
    return _one_gradient(0, grad_output, input, weight, stride, padding, dilation, groups)


def conv2d_weight(
    input: Tensor,
    weight_size: Sequence[int],
    grad_output: Tensor,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.grad.conv2d_weight`: the wgrad pass.

    >>> conv2d_weight(torch.randn(1, 8, 5, 5), (16, 8, 3, 3), torch.randn(1, 16, 3, 3)).shape
    torch.Size([16, 8, 3, 3])
    """
    weight = grad_output.new_empty((1,)).expand(weight_size)
    return _one_gradient(1, grad_output, input, weight, stride, padding, dilation, groups)


def _one_gradient(
    which: int,
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    groups: int,
) -> Tensor:
    geometry = _geometry(2, stride, padding, dilation, False, 0, groups)
    mask = [i == which for i in range(3)]
    result = convolution_backward(grad, input, weight, None, *geometry, mask)[which]
    assert result is not None
    return result


def _geometry(
    axes: int,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> tuple[Sequence[int], Sequence[int], Sequence[int], bool, Sequence[int], int]:
    axes = max(axes, 1)  # the operator refuses a weight of too few dimensions, and names the shapes
    return (
        integers(stride, "stride", axes),
        integers(padding, "padding", axes),
        integers(dilation, "dilation", axes),
        bool(transposed),
        integers(output_padding, "output_padding", axes) if transposed else (0,) * axes,
        integer(groups, "groups"),
    )


def _forward(
    axes: int,
    target: str,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    groups: int,
    transposed: bool = False,
    output_padding: Ints = 0,
) -> Tensor:
    is_batched = input.dim() == axes + 2
    if weight.dim() != axes + 2 or not (is_batched or input.dim() == axes + 1):
        raise RuntimeError(
            f"expected {axes + 1}D (unbatched) or {axes + 2}D (batched) input and a {axes + 2}D "
            f"weight, but got input {list(input.shape)} and weight {list(weight.shape)}"
        )
    geometry: tuple
    if isinstance(padding, str) and not transposed:
        s, _, d, _, _, groups = _geometry(axes, stride, 0, dilation, False, 0, groups)
        before, after = named_padding(padding, [int(n) for n in weight.shape[2:]], s, d)
        geometry = s, before, d, False, [b - a for a, b in zip(before, after, strict=True)], groups
    else:
        geometry = _geometry(axes, stride, padding, dilation, transposed, output_padding, groups)
    if torch._C._is_any_autocast_enabled():
        input, weight, bias = autocast(input, weight, bias)
    if is_batched:
        return convolve(input, weight, bias, *geometry, target)
    return convolve(input.unsqueeze(0), weight, bias, *geometry, target).squeeze(0)
