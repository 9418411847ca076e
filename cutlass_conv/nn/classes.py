"""The class that a layer takes when it is converted, and the way back.

A layer changes class and nothing else, so all that refers to it or to its parameters stays right.
"""

from __future__ import annotations

import copyreg
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from cutlass_conv.nn.modules import CutlassConv1d, CutlassConv2d, CutlassConvTranspose2d
from cutlass_conv.nn.weights import finish_moving
from cutlass_conv.ops import functional
from cutlass_conv.quant.conversion import rebase

OURS: dict[type, type] = {
    nn.Conv1d: CutlassConv1d,
    nn.Conv2d: CutlassConv2d,
    nn.ConvTranspose2d: CutlassConvTranspose2d,
}
_FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    F.conv1d: functional.conv1d,
    F.conv2d: functional.conv2d,
    F.conv_transpose2d: functional.conv_transpose2d,
    torch.convolution: functional.convolution,
}
# Both grow as subclasses are met.
_converted = dict(OURS)
_original = {ours: theirs for theirs, ours in OURS.items()}


def is_converted(module: nn.Module) -> bool:
    return isinstance(module, tuple(OURS.values()))


def convert_class(layer: nn.Module) -> None:
    if not is_converted(layer):
        rebase(layer, _converted_class(parametrize.type_before_parametrizations(layer)))


def revert_class(layer: nn.Module) -> None:
    """A user's own subclass of one of our modules has nothing to go back to, and stays."""
    if original := _original.get(parametrize.type_before_parametrizations(layer)):
        rebase(layer, original)


def _converted_class(original: type) -> type:
    if original not in _converted:
        ours = _converted.setdefault(original, _derive(original))
        _original[ours] = original
    return _converted[original]


def _derive(subclass: Any) -> type:
    """Our module goes between a subclass and PyTorch's module, where `super()` finds it."""
    stock: Any = next(stock for stock in OURS if issubclass(subclass, stock))

    def reduce(self: Any, protocol: int) -> Any:
        # Pickle finds a class by its name, and this one exists only once it is asked for.
        recipe = subclass.__reduce_ex__(self, max(protocol, 2))
        is_default = recipe[0] is copyreg.__newobj__  # type: ignore[attr-defined]
        return (_new_converted, (subclass,), *recipe[2:]) if is_default else recipe

    body = {"__module__": __name__, "__doc__": subclass.__doc__, "__reduce_ex__": reduce}
    if any(getattr(subclass, m) is not getattr(stock, m) for m in ("forward", "_conv_forward")):
        body["forward"] = _redirected(subclass.forward)
    if issubclass(subclass, LazyModuleMixin):
        body |= _lazy_members(subclass)
    return type(f"Cutlass{subclass.__name__}", (subclass, OURS[stock]), body)


def _new_converted(subclass: type) -> object:
    """Pickles refer to this function by name."""
    return object.__new__(_converted_class(subclass))


def _lazy_members(subclass: Any) -> dict[str, Any]:
    def initialize_parameters(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        subclass.initialize_parameters(self, *args, **kwargs)
        finish_moving(self)

    final = subclass.cls_to_become
    if final is not None and issubclass(final, tuple(OURS)):
        final = final if issubclass(final, tuple(OURS.values())) else _converted_class(final)
    return {"initialize_parameters": initialize_parameters, "cls_to_become": final}


def _redirected(own_forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(own_forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with _Redirect():
            return own_forward(self, *args, **kwargs)

    return forward


class _Redirect(TorchFunctionMode):
    """Sends PyTorch's convolution functions to ours.

    A mode is off while its handler runs, and our functions pass through every active mode before
    they start. So their own fallback to PyTorch never comes back here.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        return _FUNCTIONS.get(func, func)(*args, **(kwargs or {}))
