"""Tensor subclasses that override `__torch_function__`, and so may give `F.conv2d` a meaning."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, handle_torch_function

from cutlass_conv.ops.context import note_fallback
from cutlass_conv.planning.support import why_unsupported

Function = Callable[..., Any]


def through_overrides(ours: Function, theirs: Function, args: tuple) -> Any:
    """Call `ours`, whose first three arguments are operands, past modes and subclasses."""
    if not any(map(_overrides, args[:3])) or not torch._C._is_torch_function_enabled():
        return handle_torch_function(ours, args[:3], *args)
    if torch.compiler.is_compiling():
        note_fallback(str(why_unsupported("tensor subclasses in a compiled graph")), warn=False)
        return theirs(*args)
    with _AfterSubclasses(ours, theirs):
        return theirs(*args)


def _overrides(operand: object) -> bool:
    """A proxy of `torch.fx` is no tensor. It records whichever function it is given."""
    if not isinstance(operand, torch.Tensor) or type(operand) in (torch.Tensor, torch.nn.Parameter):
        return False
    return type(operand).__torch_function__ is not torch._C._disabled_torch_function_impl


class _AfterSubclasses(TorchFunctionMode):
    """A subclass sees PyTorch's function, which it knows. When it calls that in turn, we run."""

    def __init__(self, ours: Function, theirs: Function) -> None:
        super().__init__()
        self.ours, self.theirs = ours, theirs

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func is not self.theirs:
            return func(*args, **(kwargs or {}))
        return NotImplemented if types else self.ours(*args, **(kwargs or {}))
