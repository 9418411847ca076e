"""The graphs in a pickle of the first release, and the helpers that they call."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from cutlass_conv.nn.fusion.replay import signature_of
from cutlass_conv.pickling import Field, Versioned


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


class Program(Versioned):
    """A graph as source code. An unpickled `fx.GraphModule` is retraced, and loses side effects."""

    source: str
    _imports: dict[str, str]
    _objects: dict[str, Any]
    _structure: pytree.TreeSpec
    _pickled: ClassVar = {
        "source": Field("source"),
        "modules": Field("_imports"),
        "objects": Field("_objects"),
        "structure": Field("_structure"),
    }

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != "_forward"}

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, tuple):  # format 1
            self.source, self._imports, self._objects, self._structure = state
        else:
            super().__setstate__(state)
        self._compile()

    def _compile(self) -> None:
        scope = {name: importlib.import_module(path) for name, path in self._imports.items()}
        scope |= self._objects
        exec(compile(self.source, "<fused graph>", "exec"), scope)
        self._forward: Any = scope["forward"]

    def __call__(self, owner: nn.Module, tensors: Sequence[Tensor]) -> Any:
        return pytree.tree_unflatten(self._forward(owner, *tensors), self._structure)


@dataclass(eq=False, repr=False)
class Shortcut(Versioned):
    """Replaces a module's `forward`: runs the program recorded for the call's signature, if any.

    `settings` are the plain attributes that the recordings read, with the module that has them.
    """

    owner: nn.Module
    module: nn.Module
    programs: list[tuple[tuple, Program]]
    settings: list[tuple[nn.Module, dict[str, Any]]]

    _pickled: ClassVar = {key: Field(key) for key in ("owner", "module", "programs", "settings")}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        signature, tensors = signature_of(args, kwargs)
        is_unchanged = not torch.is_grad_enabled() and all(
            old.items() <= vars(module).items() for module, old in self.settings
        )
        for known, program in self.programs:
            if is_unchanged and known == signature:
                return program(self.owner, tensors)
        return type(self.module).forward(self.module, *args, **kwargs)
