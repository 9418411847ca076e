"""Which modules of a model are captured, each as a fused module of its own.

Where a model's own code breaks the graph and calls no convolution itself, as a detector's does,
capturing it would gain nothing, and with symbolic sizes could take minutes.
"""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import fx, nn
from torch.nn.modules.conv import _ConvNd
from torch.nn.utils import parametrize


class Holder(nn.Module):
    """Stands for a model from whose class no other can be derived, such as a scripted one."""

    is_holder = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "model" or name.startswith("_"):
            return super().__getattr__(name)
        return getattr(self.model, name)


def with_a_plain_class(model: nn.Module, method: str) -> nn.Module:
    return Holder(model).eval() if method == "forward" and not _has_a_plain_class(model) else model


def _has_a_plain_class(module: nn.Module) -> bool:
    if isinstance(module, (torch.jit.ScriptModule, fx.GraphModule, _ConvNd)) or "forward" in vars(
        module
    ):
        return False
    is_function = inspect.isfunction(inspect.getattr_static(module, "forward", None))
    return is_function and not parametrize.is_parametrized(module)


def parts_to_capture(
    model: nn.Module, kept: Collection[str], convolving: Collection[str]
) -> list[str]:
    """`kept` are the modules that break the graph, and `convolving` those that call `F.conv*`."""
    names = {module: name for name, module in model.named_modules()}

    def called(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            is_container = inspect.getattr_static(child, "forward") is nn.Module.forward
            yield from called(child) if is_container else [child]

    def visit(module: nn.Module) -> Iterator[str]:
        if not any(names[one] in convolving for one in module.modules()):
            return
        name, children = names[module], list(called(module))
        owners = name, *(names[one] for one in children if not _has_a_plain_class(one))
        is_needed = name not in kept or any(owner in convolving for owner in owners)
        if is_needed and (module is model or _has_a_plain_class(module)):
            yield name
        else:
            yield from (found for child in children for found in visit(child))

    return list(dict.fromkeys(visit(model)))
