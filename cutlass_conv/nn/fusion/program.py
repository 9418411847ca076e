"""A rewritten graph as a function that can be pickled, and the helpers that it calls."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Sequence
from functools import reduce
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.node import _get_qualified_name
from torch.utils import _pytree as pytree

_LITERALS = (bool, int, float, str, type(None), type(...), torch.dtype, torch.memory_format)


def is_literal(value: object) -> bool:
    return type(value) in _LITERALS or type(value) is torch.device


def is_nameable(function: Callable[..., Any]) -> bool:
    """Generated code calls PyTorch's functions by name, so the name has to lead back to them."""
    try:
        root, *path = _get_qualified_name(function).split(".")
        return root != "torch" or reduce(getattr, path, sys.modules[root]) is function
    except (AttributeError, RuntimeError):
        return False


def signature_of(args: tuple, kwargs: dict) -> tuple[tuple | None, list[Tensor]]:
    """All about a call that a recording takes for granted, or None, and the call's tensors."""
    leaves, structure = pytree.tree_flatten((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if not all(isinstance(leaf, Tensor) or is_literal(leaf) for leaf in leaves):
        return None, tensors
    kinds = (leaf.dim() if isinstance(leaf, Tensor) else (type(leaf), str(leaf)) for leaf in leaves)
    return (structure, *kinds), tensors


def call_kept(module: Callable[..., Any], args: tuple, kwargs: dict) -> Tensor:
    result = module(*args, **kwargs)
    if not isinstance(result, Tensor):
        raise RuntimeError(
            f"{type(getattr(module, '__self__', module)).__name__} returned a tensor when it was "
            f"fused, and now {type(result).__name__}: fuse the parts of the model separately"
        )
    return result


def unpack(parts: Sequence[Tensor], count: int) -> Sequence[Tensor]:
    if len(parts) != count:
        raise RuntimeError(
            f"a tensor was split into {count} parts when the model was fused, and now into "
            f"{len(parts)}: fuse it again with an example of this size"
        )
    return parts


class Program:
    """It keeps the source. `fx.GraphModule` is traced anew on loading, which drops side effects."""

    def __init__(self, graph: fx.Graph, structure: pytree.TreeSpec) -> None:
        code = graph.python_code("self")
        used = {name: value for name, value in code.globals.items() if name in code.src}
        modules = {name: v.__name__ for name, v in used.items() if isinstance(v, ModuleType)}
        objects = {name: v for name, v in used.items() if name not in modules}
        self.__setstate__((code.src, modules, objects, structure))

    def __getstate__(self) -> tuple:
        return self._state

    def __setstate__(self, state: tuple) -> None:
        self._state = state
        self.source, modules, objects, self._structure = state
        scope = {name: importlib.import_module(path) for name, path in modules.items()} | objects
        exec(compile(self.source, "<fused graph>", "exec"), scope)
        self._forward: Any = scope["forward"]

    def __call__(self, owner: nn.Module, tensors: Sequence[Tensor]) -> Any:
        return pytree.tree_unflatten(self._forward(owner, *tensors), self._structure)


class Shortcut:
    """Takes the place of a module's `forward`, for the calls that are like a recorded one.

    `settings` are the plain attributes that the recordings read, with the module that has them.
    """

    def __init__(
        self,
        owner: nn.Module,
        module: nn.Module,
        programs: list[tuple[tuple, Program]],
        settings: list[tuple[nn.Module, dict[str, Any]]],
    ) -> None:
        self.owner, self.module, self.programs, self.settings = owner, module, programs, settings

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        signature, tensors = signature_of(args, kwargs)
        is_unchanged = not torch.is_grad_enabled() and all(
            old.items() <= vars(module).items() for module, old in self.settings
        )
        for known, program in self.programs:
            if is_unchanged and known == signature:
                return program(self.owner, tensors)
        return type(self.module).forward(self.module, *args, **kwargs)
