"""Running a user's model so that nothing of it, or of its inputs, is changed afterwards."""

from __future__ import annotations

import copy
import dataclasses
import operator
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from cutlass_conv.nn.model_call import ModelCall, parts_of, tensors_in
from cutlass_conv.nn.snapshots import containers, replace_tensors, snapshot
from cutlass_conv.nn.user_ops import op_of
from cutlass_conv.planning.views import ALIGNMENT

# Deep enough for a cache that holds a list of layers, and not for a trainer's data sets.
_NESTED_OBJECTS = 2


def skew_of(tensor: Tensor) -> int:
    """The tensor's misalignment in elements. With the strides, it decides what is copied."""
    address = tensor.storage_offset() * tensor.itemsize if tensor.is_meta else tensor.data_ptr()
    return int(address) % ALIGNMENT // tensor.itemsize


def span_of(tensor: Tensor) -> int:
    """Elements from the first to the last, gaps included."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


def clone_strided(tensor: Tensor) -> Tensor:
    """A copy with the same strides and misalignment, which `clone` would not keep."""
    tensor = tensor.detach()
    if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_quantized:
        return tensor.clone()
    skew, span = skew_of(tensor), span_of(tensor)
    memory = tensor.new_empty(skew + span)
    memory[skew:] = tensor.as_strided((span,), (1,))
    return memory.as_strided(tensor.shape, tensor.stride(), skew).detach()


@contextmanager
def preserving_state(
    call: ModelCall,
    stand_in: Callable[[Tensor], Tensor] = clone_strided,
    all_gradients: bool = False,
) -> Iterator[ModelCall]:
    """Give the model stand-ins for its tensors, and yield the call with stand-ins for its inputs.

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
            made[id(tensor)] = made[id(new)] = new
        return made[id(tensor)]

    modules, inputs = list(call.model.modules()), (call.args, call.kwargs)
    ops = (op for op in map(op_of, modules) if isinstance(op, nn.Module))
    modules += [module for op in dict.fromkeys(ops) for module in op.modules()]
    attributes = tuple(map(vars, modules))
    wants_gradients = all_gradients or torch.is_grad_enabled()
    with ExitStack() as stack:
        stack.enter_context(preserving_generators(call))
        # Compiled code and inference mode both hide single operators from a dispatch mode.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(wants_gradients))
        if all_gradients:
            stack.enter_context(_AlreadyRequiresGrad())
        for module in modules:
            stack.callback(_restore_class, module, type(module))
        for container in containers((attributes, inputs), _NESTED_OBJECTS):
            stack.callback(snapshot(container))
        for container in list(containers(attributes, _NESTED_OBJECTS)):
            replace_tensors(container, replace)
        args, kwargs = _mapped(partial(replace, is_input=True), inputs)
        for container in list(containers((args, kwargs), _NESTED_OBJECTS)):
            replace_tensors(container, replace)  # in objects such as a key-value cache
        yield dataclasses.replace(call, args=args, kwargs=kwargs)


@contextmanager
def preserving_generators(call: ModelCall) -> Iterator[None]:
    """Put back the state of the global random number generators, and of any among the inputs."""
    gpus = sorted({tensor.get_device() for tensor in call.tensors if tensor.is_cuda})
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(gpus))
        stack.callback(random.setstate, random.getstate())
        if (numpy := sys.modules.get("numpy.random")) is not None:
            stack.callback(numpy.set_state, numpy.get_state(legacy=False))
        for generator in tree_leaves((call.args, call.kwargs)):
            if isinstance(generator, torch.Generator):
                stack.callback(generator.set_state, generator.get_state())
        yield


def copied_inputs(
    call: ModelCall, change: Callable[[Tensor], Tensor] = clone_strided
) -> tuple[tuple, dict[str, Any]]:
    """The call's inputs in containers of their own, with `change` of each distinct tensor."""
    made: dict[int, Tensor] = {}

    def once(tensor: Tensor) -> Tensor:
        return (
            made[id(tensor)] if id(tensor) in made else made.setdefault(id(tensor), change(tensor))
        )

    return _mapped(once, (call.args, call.kwargs))


def _restore_class(module: nn.Module, kind: type) -> None:
    if type(module) is not kind:
        module.__class__ = kind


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
        for key, part in parts_of(item):
            is_container = isinstance(item, (list, Mapping))
            (operator.setitem if is_container else object.__setattr__)(
                other, key, _mapped(change, part)
            )
        return other

    return tree_map(leaf, value)


@contextmanager
def preserving_gradients(outputs: Iterable[Tensor]) -> Iterator[None]:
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


class _AlreadyRequiresGrad(TorchFunctionMode):
    """Ignores a redundant `requires_grad = True`, which would raise on a non-leaf stand-in."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func == Tensor.requires_grad.__set__:  # type: ignore[attr-defined]
            tensor, value = args
            if value and tensor.requires_grad:
                return None
        return func(*args, **(kwargs or {}))


class _Writable(torch.autograd.Function):
    """A non-leaf alias of a tensor, so that a model may change its input in place."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        return None
