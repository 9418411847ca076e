"""Running a user's model so that nothing of it, or of its inputs, is changed afterwards."""

from __future__ import annotations

import copy
import dataclasses
import operator
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_map

from cutlass_conv.nn.conversion import check_module
from cutlass_conv.planning.views import ALIGNMENT

_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def usable(model: nn.Module, tool: str) -> nn.Module:
    """The model that `tool` should run: a parallel wrapper would wait for its gradients."""
    check_module(model)
    while isinstance(model, _WRAPPERS):
        model = model.module
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if is_lazy(tensor):
            raise ValueError(f"{name} is lazy and has no shape yet: call the model before {tool}")
        if hasattr(tensor, "device_mesh"):
            raise ValueError(f"{name} is sharded: call {tool} before sharding the model")
    return model


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    for _, part in _parts(value):
        yield from tensors_in(part)


def _parts(value: object) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, (tuple, list, Mapping)):
        return value.items() if isinstance(value, Mapping) else enumerate(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return vars(value).items() if isinstance(value, SimpleNamespace) else ()


def skew_of(tensor: Tensor) -> int:
    """Elements past the last aligned address. With strides, it decides what has to be copied."""
    address = tensor.storage_offset() * tensor.itemsize if tensor.is_meta else tensor.data_ptr()
    return int(address) % ALIGNMENT // tensor.itemsize


def span_of(tensor: Tensor) -> int:
    """Elements from the first to the last, gaps included."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


def twin(tensor: Tensor) -> Tensor:
    """A copy that keeps even the strides and the misalignment that `clone` would tidy up."""
    tensor = tensor.detach()
    if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_quantized:
        return tensor.clone()
    skew, span = skew_of(tensor), span_of(tensor)
    memory = tensor.new_empty(skew + span)
    memory[skew:] = tensor.as_strided((span,), (1,))
    return memory.as_strided(tensor.shape, tensor.stride(), skew).detach()


@contextmanager
def borrowed(
    model: nn.Module,
    inputs: tuple,
    stand_in: Callable[[Tensor], Tensor] = twin,
    all_gradients: bool = False,
) -> Iterator[tuple]:
    """Give the model stand-ins for its tensors, and yield stand-ins for the inputs.

    Afterwards each module has its old class, attributes and hooks, and the random number
    generators their old state. `all_gradients` makes frozen parameters and inputs require one.
    """
    made: dict[int, Tensor] = {}

    def replace(tensor: Tensor, is_input: bool = False) -> Tensor:
        if id(tensor) not in made:
            is_parameter = isinstance(tensor, nn.Parameter)
            is_forced = all_gradients and (is_parameter or is_input) and tensor.is_floating_point()
            new = stand_in(tensor).requires_grad_(tensor.requires_grad or is_forced)
            if is_parameter:
                new = nn.Parameter(new, new.requires_grad)
                vars(new).update(vars(tensor))
            elif new.requires_grad:
                new = _Writable.apply(new)
            made[id(tensor)] = new
        return made[id(tensor)]

    everything = (*model.parameters(), *tensors_in(inputs))
    gpus = sorted({tensor.get_device() for tensor in everything if tensor.is_cuda})
    wants_gradients = all_gradients or torch.is_grad_enabled()
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(gpus))
        stack.callback(random.setstate, random.getstate())
        # Compiled code and inference mode both hide single operators from a dispatch mode.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(wants_gradients))
        for module in model.modules():
            stack.callback(_snapshot(module))
            for table in (module._parameters, module._buffers, vars(module)):
                for name, value in list(table.items()):
                    if isinstance(value, Tensor):
                        table[name] = replace(value)  # type: ignore[assignment]
        yield _mapped(lambda tensor: replace(tensor, is_input=True), inputs)


def _mapped(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """A copy of `value` with other tensors in all the places that `tensors_in` looks."""

    def leaf(item: Any) -> Any:
        if isinstance(item, Tensor):
            return change(item)
        if not any(True for _ in tensors_in(item)):
            return item
        if isinstance(item, tuple):  # of a class that pytree does not know
            return tuple.__new__(type(item), _mapped(change, list(item)))
        other = copy.copy(item)
        for key, part in _parts(item):
            is_container = isinstance(item, (list, Mapping))
            (operator.setitem if is_container else object.__setattr__)(
                other, key, _mapped(change, part)
            )
        return other

    return tree_map(leaf, value)


@contextmanager
def gradients_kept(outputs: Iterable[Tensor]) -> Iterator[None]:
    """Put back the `.grad` of every leaf behind `outputs`: one in a closure has no stand-in."""
    nodes = [output.grad_fn for output in outputs if output.grad_fn is not None]
    seen = set(nodes)
    for node in nodes:
        fresh = {earlier for earlier, _ in node.next_functions if earlier is not None} - seen
        seen |= fresh
        nodes += fresh
    kept = [(node.variable, node.variable.grad) for node in nodes if hasattr(node, "variable")]
    for leaf, _ in kept:
        leaf.grad = None
    try:
        yield
    finally:
        for leaf, grad in kept:
            leaf.grad = grad


class _Writable(torch.autograd.Function):
    """The same memory, but no leaf, so that a model may change its input in place."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        return None


def _snapshot(module: nn.Module) -> Callable[[], None]:
    """Containers are refilled and never replaced, since the handles of hooks refer to them."""
    kind = type(module)
    held = [value for value in vars(module).values() if isinstance(value, (dict, list, set))]
    contents: list[tuple[Any, Any]] = [(box, box.copy()) for box in (vars(module), *held)]

    def restore() -> None:
        for box, content in contents:
            box.clear()
            (box.extend if isinstance(box, list) else box.update)(content)
        if type(module) is not kind:
            module.__class__ = kind

    return restore
