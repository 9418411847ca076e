"""Running a model on tensors that have a shape and strides but no values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._mode_utils import no_dispatch

from cutlass_conv.ops.context import dry_run
from cutlass_conv.ops.geometry import is_channels_last
from cutlass_conv.tools.borrowing import borrowed, skew_of, span_of, tensors_in

_ATEN = torch.ops.aten
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# PyTorch's meta kernels for batch norm and activations are written in Python. They take longer than
# all else in a layer, and some get the strides wrong, which would show as copies that no run makes.
_ACTIVATIONS = ("elu", "gelu", "hardsigmoid", "hardswish", "hardtanh", "sigmoid", "silu")
_IN_PLACE = {getattr(_ATEN, f"{name}_") for name in (*_ACTIVATIONS, "relu", "add", "mul")}
_ELEMENTWISE = {
    *(getattr(_ATEN, name) for name in (*_ACTIVATIONS, "relu", "add", "mul")),
    *(getattr(_ATEN, f"{name}_backward") for name in (*_ACTIVATIONS, "softplus", "threshold")),
}
# The first result of these has the memory format of one argument.
_FORMAT_OF = {_ATEN.cudnn_batch_norm.default: 0, _ATEN.cudnn_batch_norm_backward.default: 0}
_FORMAT_ON_CPU = _FORMAT_OF | {
    _ATEN.channel_shuffle.default: 0,
    _ATEN.native_group_norm.default: 0,
    _ATEN.native_group_norm_backward.default: 1,
    _ATEN.reflection_pad2d.default: 0,
    _ATEN.reflection_pad2d_backward.default: 1,
    _ATEN.replication_pad2d.default: 0,
    _ATEN.replication_pad2d_backward.default: 1,
    _ATEN.roll.default: 0,
}


@contextmanager
def rehearsal(model: nn.Module, inputs: tuple) -> Iterator[tuple]:
    """As `borrowed`, with no values. Calls on CPU tensors reach our operators, as if on a GPU.

    Real tensors become fakes, which keep their device, and with it autocast. If any tensor is on
    the meta device, all go there.
    """
    is_meta = any(tensor.is_meta for tensor in (*tensors_in(inputs), *model.parameters()))
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    def stand_in(tensor: Tensor) -> Tensor:
        if tensor.layout is not torch.strided:
            return tensor.detach().to("meta") if is_meta else mode.from_tensor(tensor.detach())
        skew = skew_of(tensor)
        memory = torch.empty(skew + span_of(tensor), dtype=tensor.dtype, device="meta")
        shell = memory.as_strided(tensor.shape, tensor.stride(), skew).detach()
        return shell if is_meta else FakeTensor(mode, shell, tensor.device)

    with (
        dry_run(),
        borrowed(model, inputs, stand_in) as stand_ins,
        nullcontext() if is_meta else mode,
    ):
        yield stand_ins


def rehearse(func: Any, args: tuple, kwargs: dict) -> Any:
    """One of PyTorch's operators, with the strides that it would really give."""
    first = args[0] if args else None
    if not isinstance(first, Tensor) or not (isinstance(first, FakeTensor) or first.is_meta):
        return func(*args, **kwargs)
    if func is _ATEN.native_batch_norm.default:
        return _in_format_of(first), _per_channel(first), _per_channel(first)
    if func is _ATEN.native_batch_norm_backward.default:
        input, weight = args[1:3]
        dtype = input.dtype if weight is None else weight.dtype
        grads = _in_format_of(input), _per_channel(input, dtype), _per_channel(input, dtype)
        return tuple(grad if kept else None for grad, kept in zip(grads, args[9], strict=True))
    family = getattr(func, "overloadpacket", None)
    if family in _IN_PLACE and _is_plain(args, kwargs):
        return first
    if family in _ELEMENTWISE and _is_plain(args, kwargs):
        return _elementwise_result(list(tensors_in(args)))

    try:
        result = func(*args, **kwargs)
    except RuntimeError as error:
        if _NEEDS_VALUES.isdisjoint(func.tags):
            raise
        raise ValueError(
            f"explain computes no values, and the model needs them for {func}. Explain the part "
            "before that, such as its backbone, or run it inside cutlass_conv.trace()."
        ) from error
    if func in _FORMAT_ON_CPU and (func in _FORMAT_OF or first.is_cpu):
        main = result if isinstance(result, Tensor) else result[0]
        main = _in_format_of(args[_FORMAT_ON_CPU[func]], None if main is None else main.shape)
        return main if isinstance(result, Tensor) else (main, *result[1:])
    return result


def _is_plain(args: tuple, kwargs: dict) -> bool:
    """Whether the result has the shape and the type of the first operand."""
    first = args[0]
    alike = all((t.shape, t.dtype) == (first.shape, first.dtype) for t in tensors_in(args))
    is_real = first.is_floating_point() and not any(isinstance(arg, complex) for arg in args)
    return alike and is_real and first.numel() > 1 and not [*tensors_in(kwargs)]


def _elementwise_result(operands: Sequence[Tensor]) -> Tensor:
    """Its axes are in the order of the first operand that is not broadcast."""
    leader = next((t for t in operands if 0 not in t.stride()), operands[0])
    shape, strides, step = leader.shape, list(leader.stride()), 1
    for axis in sorted(range(len(shape)), key=lambda i: (strides[i], shape[i] > 1, -i)):
        strides[axis], step = step, step * shape[axis]
    return _empty(leader, shape, strides)


def _in_format_of(tensor: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    shape = tensor.shape if shape is None else shape
    is_last = tensor.dim() == 4 and is_channels_last(tensor, tensor)
    layout = torch.channels_last if is_last else torch.contiguous_format
    with no_dispatch():
        strides = torch.empty(shape, device="meta", memory_format=layout).stride()
    return _empty(tensor, shape, strides)


def _per_channel(tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return _empty(tensor, tensor.shape[1:2], (1,), dtype)


def _empty(
    like: Tensor, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype | None = None
) -> Tensor:
    with no_dispatch():
        shell = torch.empty_strided(shape, strides, dtype=dtype or like.dtype, device="meta")
        if isinstance(like, FakeTensor):
            return FakeTensor(like.fake_mode, shell, like.fake_device)
        return shell
