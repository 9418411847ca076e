"""Running a model on tensors that have a shape and strides but no values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_map_only

from cutlass_conv.nn.model_call import ModelCall, has_group_offloading, tensors_in
from cutlass_conv.nn.preserving import preserving_state, skew_of, span_of
from cutlass_conv.ops.context import binding_for, dry_run
from cutlass_conv.ops.geometry import is_channels_last, memory_format
from cutlass_conv.tools.inspecting.constants import Constants, needs_values

_ATEN = torch.ops.aten
# PyTorch's meta kernels for batch norm and activations are written in Python. They take longer than
# all else in a layer, and some get the strides wrong, which would show as copies that no run makes.
_ACTIVATIONS = ("elu", "gelu", "hardsigmoid", "hardswish", "hardtanh", "sigmoid", "silu")
_IN_PLACE = {getattr(_ATEN, f"{name}_") for name in (*_ACTIVATIONS, "relu", "add", "mul")}
_ELEMENTWISE = {
    *(getattr(_ATEN, name) for name in (*_ACTIVATIONS, "relu", "add", "mul")),
    *(getattr(_ATEN, f"{name}_backward") for name in (*_ACTIVATIONS, "softplus", "threshold")),
}
# The first result of these operators has the memory format of the argument at this index. Those
# that are only in the CPU's table give NCHW on a GPU.
_GROUP_NORM = {_ATEN.native_group_norm.default: 0, _ATEN.native_group_norm_backward.default: 1}
_FORMAT_ON_GPU = {_ATEN.cudnn_batch_norm.default: 0, _ATEN.cudnn_batch_norm_backward.default: 0}
if torch.__version__ >= "2.15.0.dev":  # it compares as a version. The first with NHWC GroupNorm
    _FORMAT_ON_GPU |= _GROUP_NORM
_FORMAT_ON_CPU = {
    **_FORMAT_ON_GPU,
    **_GROUP_NORM,
    _ATEN.channel_shuffle.default: 0,
    _ATEN.pixel_shuffle.default: 0,
    _ATEN.reflection_pad2d.default: 0,
    _ATEN.reflection_pad2d_backward.default: 1,
    _ATEN.replication_pad2d.default: 0,
    _ATEN.replication_pad2d_backward.default: 1,
    _ATEN.roll.default: 0,
}


class FakeRun:
    """One fake run. Calls on CPU tensors reach our operators, as if on a GPU.

    Real tensors become fakes, which keep their device, and with it autocast. If any tensor is on
    the meta device, all go there. Results have the strides that a GPU would give them, unless the
    tensors are on the CPU and a simulator is there to run them.
    """

    def __init__(self, call: ModelCall, is_for_gpu: bool) -> None:
        tensors = call.tensors
        self._call, self._constants = call, Constants()
        self._is_meta = any(tensor.is_meta for tensor in tensors)
        self._device = tensors[0].device if tensors else torch.device("cpu")
        self._is_placed_by_hooks = any(map(_moves_weights, call.model.modules()))
        self._mode = FakeTensorMode(allow_non_fake_inputs=True)
        is_simulated = not is_for_gpu and all(t.is_cpu and binding_for(t) for t in tensors)
        self._formats = _FORMAT_ON_CPU if is_simulated else _FORMAT_ON_GPU
        # Images and other activations are never computed on.
        inputs = tensors_in((call.args, call.kwargs))
        self._activations = {id(t) for t in inputs if t.is_floating_point() and t.dim() > 1}

    @contextmanager
    def stand_ins(self) -> Iterator[ModelCall]:
        """`preserving_state`, with fake or meta tensors as the stand-ins."""
        with (
            dry_run(),
            preserving_state(self._call, self._stand_in) as call,
            nullcontext() if self._is_meta else self._mode,
        ):
            for module in call.model.modules():
                vars(module)["_apply"] = partial(_apply_by_replacing, module)
                if _moves_weights(module):  # it would move the real ones
                    module.forward = vars(module).get("_old_forward") or _own_forward(module)
            yield call

    def run(self, func: Any, args: tuple, kwargs: dict) -> Any:
        """Run one of PyTorch's operators, and give its result the strides of a real run."""
        if needs_values(func, args, kwargs):
            if (known := self._constants.compute(func, args, kwargs)) is not None:
                if func is _ATEN._to_copy.default:
                    return known
                device = next(tensors_in(args)).device
                with no_dispatch():
                    return tree_map_only(Tensor, partial(self._stand_in, device=device), known)
            try:
                return func(*args, **kwargs)
            except RuntimeError as error:
                raise ValueError(
                    f"explain computes no values, and the model needs them for {func}. Try it in "
                    "eval mode and off the meta device, or explain the part before that, such as "
                    "its backbone, or run it inside cutlass_conv.trace()."
                ) from error
        result = _shortcut(func, args, kwargs)
        result = func(*args, **kwargs) if result is None else result
        if func in _FORMAT_ON_CPU:
            main, *others = (result,) if isinstance(result, Tensor) else result
            if main is not None:
                like = args[_FORMAT_ON_CPU[func]]
                main = _in_format_of(like, main.shape, keeps=func in self._formats)
            result = (main, *others) if others else main
        self._constants.follow(func, args, kwargs, result)
        return result

    def _stand_in(self, tensor: Tensor, device: torch.device | None = None) -> Tensor:
        if tensor.layout is not torch.strided:
            tensor = tensor.detach()
            return tensor.to("meta") if self._is_meta else self._mode.from_tensor(tensor)
        skew = skew_of(tensor)
        memory = torch.empty(skew + span_of(tensor), dtype=tensor.dtype, device="meta")
        shell = memory.as_strided(tensor.shape, tensor.stride(), skew).detach()
        if not self._is_meta:
            is_elsewhere = tensor.is_meta or self._is_placed_by_hooks
            device = device or (self._device if is_elsewhere else tensor.device)
            shell = FakeTensor(self._mode, shell, device)
        if id(tensor) not in self._activations:
            self._constants.remember(shell, tensor)
        return shell


def _moves_weights(module: nn.Module) -> bool:
    """Whether a hook of accelerate or diffusers moves the weights to the device for each call."""
    return "_hf_hook" in vars(module) or has_group_offloading(module)


def _own_forward(module: nn.Module) -> Callable[..., Any]:
    return type(module).forward.__get__(module)


def _apply_by_replacing(
    module: nn.Module, change: Callable[[Tensor], Tensor], recurse: bool = True
) -> nn.Module:
    """`Module._apply` that replaces parameters, since fake ones cannot be swapped in place."""
    for child in module.children() if recurse else ():
        child._apply(change)
    for name, parameter in module.named_parameters(recurse=False):
        module._parameters[name] = nn.Parameter(change(parameter.detach()), parameter.requires_grad)
    for name, buffer in module.named_buffers(recurse=False):
        module._buffers[name] = change(buffer)
    return module


def _shortcut(func: Any, args: tuple, kwargs: dict) -> Any:
    """The result of an operator whose meta kernel is slow or gives wrong strides, else None."""
    first = next(iter(args), None)
    if not isinstance(first, Tensor) or not (isinstance(first, FakeTensor) or first.is_meta):
        return None
    if func is _ATEN.native_batch_norm.default:
        return _in_format_of(first), _per_channel(first), _per_channel(first)
    if func is _ATEN.native_batch_norm_backward.default:
        _grad, input, weight, *_, mask = args
        dtype = input.dtype if weight is None else weight.dtype
        grads = _in_format_of(input), _per_channel(input, dtype), _per_channel(input, dtype)
        return tuple(grad if kept else None for grad, kept in zip(grads, mask, strict=True))
    family = getattr(func, "overloadpacket", None)
    if family in _IN_PLACE and _is_plain(args, kwargs):
        return first
    if family in _ELEMENTWISE and _is_plain(args, kwargs):
        return _elementwise_result(list(tensors_in(args)))
    return None


def _is_plain(args: tuple, kwargs: dict) -> bool:
    """Whether the result has the shape and the type of the first operand."""
    first, *_ = args
    alike = all((t.shape, t.dtype) == (first.shape, first.dtype) for t in tensors_in(args))
    is_real = first.is_floating_point() and not any(isinstance(arg, complex) for arg in args)
    return alike and is_real and first.numel() > 1 and not [*tensors_in(kwargs)]


def _elementwise_result(operands: Sequence[Tensor]) -> Tensor:
    """An empty result whose axes are ordered like those of the first non-broadcast operand."""
    leader = next((t for t in operands if 0 not in t.stride()), operands[0])
    shape, strides, step = leader.shape, list(leader.stride()), 1
    for axis in sorted(range(len(shape)), key=lambda i: (strides[i], shape[i] > 1, -i)):
        strides[axis], step = step, step * shape[axis]
    return _empty(leader, shape, strides)


def _in_format_of(tensor: Tensor, shape: Sequence[int] | None = None, keeps: bool = True) -> Tensor:
    shape = tensor.shape if shape is None else shape
    is_last = keeps and tensor.dim() > 3 and is_channels_last(tensor, tensor)
    layout = memory_format(len(shape), is_last)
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
