"""Turning a `Conv2d` into a `QuantConv2d` and back. It keeps its identity and its Parameters."""

from __future__ import annotations

import copyreg
import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from cutlass_conv.ops import functional
from cutlass_conv.quant.modules import QuantConv2d
from cutlass_conv.quant.precision import Precision, check_precision

Precisions = Precision | Mapping[str, Precision | None]

# It grows as subclasses are met.
_quantized: dict[type, type] = {nn.Conv2d: QuantConv2d}


def resolve(
    model: nn.Module, layers: Iterable[nn.Module], precision: Precisions
) -> dict[nn.Module, Precision | None]:
    """The precision of each of `layers` that `precision` speaks of.

    A key names a layer, or a module for all the layers in it, and the longest key wins.
    """
    table = dict(precision) if isinstance(precision, Mapping) else {"": precision}
    for key, value in table.items():
        if not isinstance(key, str):
            raise TypeError(f"the keys of precision must be names of modules, got {key!r}")
        if value is not None:
            check_precision(value)
    _check_unfused(model, table)
    wanted = set(layers)
    named = [pair for pair in model.named_modules(remove_duplicate=False) if pair[1] in wanted]
    found: dict[nn.Module, Precision | None] = {}
    for key in sorted(table, key=len):
        inside = [layer for name, layer in named if not key or f"{name}.".startswith(f"{key}.")]
        if not inside and isinstance(precision, Mapping):
            known = ", ".join(repr(name) for name, _ in named[:20]) + ", ..." * (len(named) > 20)
            raise ValueError(
                f"precision names {key!r}, which neither is nor holds a convolution that is being "
                f"converted. Those are: {known or 'none'}"
            )
        found |= dict.fromkeys(inside, table[key])
    for name, layer in named:
        if found.get(layer) is None:
            continue
        if isinstance(layer, LazyModuleMixin):
            raise ValueError(f"{name!r} is lazy: call the model once before it gets a precision")
        if not isinstance(layer, nn.Conv2d) and name in table and isinstance(precision, Mapping):
            raise ValueError(f"{name!r} is a {type(layer).__name__}: only Conv2d takes a precision")
    return found


def _check_unfused(model: nn.Module, table: Mapping[str, Precision | None]) -> None:
    """A fused module never calls the layers that it was made from, even those that it keeps."""
    for name, module in model.named_modules():
        if not getattr(type(module), "ignores_precision", False):
            continue
        around = [key for key in table if not key or f"{name}.".startswith(f"{key}.")]
        inside = [key for key in table if not name or key.startswith(f"{name}.")]
        if any(table[key] for key in (*sorted(around, key=len)[-1:], *inside)):
            warnings.warn(
                f"{name or 'the model'} is fused, so its convolutions do not round: give the "
                "original model a precision, and then fuse it",
                stacklevel=4,
            )


def quantize_layer(layer: nn.Conv2d, precision: Precision) -> None:
    if not isinstance(layer, QuantConv2d):
        rebase(layer, _quantized_class(parametrize.type_before_parametrizations(layer)))
    assert isinstance(layer, QuantConv2d)
    layer.precision = precision


def unquantize_layer(layer: nn.Module) -> None:
    """A user's own subclass of `QuantConv2d` has nothing to go back to, and stays."""
    current = parametrize.type_before_parametrizations(layer)
    original = next((theirs for theirs, ours in _quantized.items() if ours is current), None)
    if original is not None:
        assert isinstance(layer, QuantConv2d)
        layer.drop_precision()
        rebase(layer, original)


def rebase(layer: nn.Module, base: type) -> None:
    """Change a layer's class, and nothing else."""
    # A parametrized layer keeps its weight as a property of a class of its own, whose first base it
    # returns to. Deep copies share that class, so it is made anew and never edited.
    if parametrize.is_parametrized(layer):
        base = type(f"Parametrized{base.__name__}", (base,), dict(vars(type(layer))))
    layer.__class__ = base


def _quantized_class(subclass: Any) -> type:
    """`QuantConv2d` goes between a subclass and `Conv2d`, where `super()` finds it."""
    if subclass in _quantized:
        return _quantized[subclass]

    @functools.wraps(subclass.forward)
    def forward(self: QuantConv2d, *args: Any, **kwargs: Any) -> Any:
        with _Rounded(self):
            return subclass.forward(self, *args, **kwargs)

    def reduce(self: QuantConv2d, protocol: int) -> Any:
        maker, arguments, *state = subclass.__reduce_ex__(self, max(protocol, 2))
        if maker is copyreg.__newobj__:  # type: ignore[attr-defined]
            maker, arguments = _new_quantized, (subclass,)
        return maker, arguments, *state

    body = {"__module__": __name__, "forward": forward, "__reduce_ex__": reduce}
    made = type(f"Quant{subclass.__name__}", (subclass, QuantConv2d), body)
    return _quantized.setdefault(subclass, made)


def _new_quantized(subclass: type) -> object:
    """Pickles name this function, since the class exists only once it has been asked for."""
    return object.__new__(_quantized_class(subclass))


class _Rounded(TorchFunctionMode):
    """Gives a layer's precision to the convolutions that its own `forward` calls."""

    def __init__(self, layer: QuantConv2d) -> None:
        super().__init__()
        self.layer = layer
        self.functions: dict[Any, Callable[..., Tensor]] = {
            F.conv2d: layer.conv2d,
            torch.convolution: self._convolution,
        }
        # Otherwise these calls are those of converted layers inside it.
        if sum(isinstance(module, nn.Conv2d) for module in layer.modules()) == 1:
            self.functions[functional.conv2d] = layer.conv2d

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        return self.functions.get(func, func)(*args, **(kwargs or {}))

    def _convolution(self, *args: Any, **kwargs: Any) -> Tensor:
        raise NotImplementedError(
            f"{type(self.layer).__name__} calls torch.convolution, which takes no precision: call "
            "torch.nn.functional.conv2d, or leave the layer out of `precision`"
        )
