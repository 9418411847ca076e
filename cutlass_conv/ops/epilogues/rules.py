"""PyTorch's functions in terms of an expression's operations, and those in terms of PyTorch's.

A rule takes the tape and then its function's arguments. It returns a value, or says as text what it
cannot compile.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from cutlass_conv.expression import ARITY, Expression

Rule = Callable[..., Any]
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
ALIASES = {
    "absolute": "abs",
    "clip": "clamp",
    "contiguous": "pos",
    "divide": "div",
    "fix": "trunc",
    "greater": "gt",
    "greater_equal": "ge",
    "less": "lt",
    "less_equal": "le",
    "multiply": "mul",
    "negative": "neg",
    "not_equal": "ne",
    "positive": "pos",
    "special_erf": "erf",
    "special_expit": "sigmoid",
    "subtract": "sub",
    "true_divide": "div",
    "truediv": "div",
    **{f"bitwise_{name}": name for name in ("and", "or", "xor")},
    "bitwise_not": "invert",
}


def _same(name: str) -> Rule:
    if ARITY[name] == 1:
        return lambda tape, input: tape.apply(name, input)
    return lambda tape, input, other: tape.apply(name, input, other)


def _on_masks(name: str) -> Rule:
    def rule(tape: Any, *given: Any) -> Any:
        values = [tape.value_of(one) for one in given]
        is_logical = all(value.is_mask for value in values)
        return tape.apply(name, *values) if is_logical else "a bitwise operation on numbers"

    return rule


def _add(tape: Any, input: Any, other: Any, *, alpha: Any = 1) -> Any:
    a, b = tape.value_of(input), tape.value_of(other)
    if a.is_mask and b.is_mask:
        return tape.apply("logical_or", a, b)
    return tape.apply("add", a, b if alpha == 1 else tape.apply("mul", b, alpha))


def _mul(tape: Any, input: Any, other: Any) -> Any:
    a, b = tape.value_of(input), tape.value_of(other)
    return tape.apply("logical_and" if a.is_mask and b.is_mask else "mul", a, b)


def _sub(tape: Any, input: Any, other: Any, *, alpha: Any = 1) -> Any:
    return tape.apply("sub", input, other if alpha == 1 else tape.apply("mul", other, alpha))


def _div(tape: Any, input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode not in (None, "trunc"):
        return f"div(rounding_mode={rounding_mode!r})"
    quotient = tape.apply("div", input, other)
    return quotient if rounding_mode is None else tape.apply("trunc", quotient)


def _pow(tape: Any, input: Any, exponent: Any) -> Any:
    """As in PyTorch, common exponents take no logarithm."""
    x = tape.value_of(input)
    if not isinstance(exponent, (int, float)) or exponent not in (2, 3, -1, -2, 0.5, -0.5):
        return tape.apply("pow", x, exponent)
    if abs(exponent) == 0.5:
        return tape.apply("sqrt" if exponent > 0 else "rsqrt", x)
    power = x
    for _ in range(int(abs(exponent)) - 1):
        power = tape.apply("mul", power, x)
    return power if exponent > 0 else tape.apply("reciprocal", power)


def _clamp(tape: Any, input: Any, min: Any = None, max: Any = None) -> Any:
    if min is None and max is None:
        return "clamp with neither min nor max"
    above = input if min is None else tape.apply("clamp_min", input, min)
    return above if max is None else tape.apply("clamp_max", above, max)


def _extreme(name: str) -> Rule:
    def rule(tape: Any, input: Any, other: Any = 0, **over: Any) -> Any:
        is_pair = not (over or isinstance(other, int))
        return tape.apply(name, input, other) if is_pair else f"{name[:3]} over a dimension"

    return rule


def _where(tape: Any, condition: Any, input: Any, other: Any) -> Any:
    a, b = tape.value_of(input), tape.value_of(other)
    result = tape.apply("where", condition, a, b)
    result.is_mask = a.is_mask and b.is_mask
    return result


def _to(tape: Any, input: Any, dtype: Any) -> Any:
    """Every value has the epilogue's type already, and a mask converts to it exactly."""
    input = tape.value_of(input)
    dtype = dtype if isinstance(dtype, torch.dtype) else getattr(dtype, "dtype", dtype)
    if dtype is tape.dtype or (input.is_mask and dtype is torch.float32):
        return _clone(tape, input, is_mask=False) if input.is_mask else input
    return tape.apply("ne", input, 0) if dtype is torch.bool else f"a conversion to {dtype}"


def _clone(tape: Any, input: Any, is_mask: bool = True) -> Any:
    return type(input)(tape, input.name, input.is_mask and is_mask)


def _detach(tape: Any, input: Any) -> Any:
    result = tape.apply("detach", input)
    result.is_read_only = True
    input.detached.append(result)
    return result


def _filled_like(tape: Any, input: Any, fill_value: Any) -> Any:
    if not isinstance(fill_value, (int, float)):
        return "a tensor as the value to fill with"
    return tape.value_of(bool(fill_value) if tape.value_of(input).is_mask else fill_value + 0.0)


def _masked_fill(tape: Any, input: Any, mask: Any, value: Any) -> Any:
    is_number = isinstance(value, (int, float))
    return _where(tape, mask, _filled_like(tape, input, value) if is_number else value, input)


def _lerp(tape: Any, input: Any, end: Any, weight: Any) -> Any:
    """From the nearer end, as in PyTorch, so that each end is exact."""
    a, b, w = tape.value_of(input), tape.value_of(end), tape.value_of(weight)
    step = b - a
    return _where(tape, abs(w) < 0.5, a + w * step, b - step * (1 - w))


def _celu(tape: Any, input: Any, alpha: float = 1.0) -> Any:
    """The unused branch gets zeros, or its overflow would make the gradient NaN."""
    below = tape.apply("expm1", tape.apply("clamp_max", input, 0) / alpha) * alpha
    return _where(tape, input > 0, input, below)


def _with_numbers(name: str, **defaults: float) -> Rule:
    """An activation whose other arguments PyTorch takes as numbers only."""

    def rule(tape: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
        keys = list(defaults)
        given = {**defaults, **{keys[i]: one for i, one in enumerate(args[: len(keys)])}, **kwargs}
        if len(given) + len(args[len(keys) :]) > len(keys):
            return f"these arguments of {name}"
        if any(isinstance(one, (Tensor, type(input))) for one in given.values()):
            return f"a tensor among the settings of {name}"
        return tape.apply(name, input, *[one + 0.0 for one in given.values()])

    return rule


def _gelu(tape: Any, input: Any, *, approximate: str = "none") -> Any:
    names = {"none": "gelu", "tanh": "gelu_tanh"}
    return tape.apply(names[approximate], input) if approximate in names else f"gelu({approximate})"


def _prelu(tape: Any, input: Any, weight: Any) -> Any:
    if not isinstance(weight, Tensor):
        return "prelu of an operand (use where, or leave its weight in the closure)"
    return _where(tape, input > 0, input, input * weight.reshape(-1, 1, 1))


_INTERNAL = ("fma", "gelu_tanh", "channel_sum")
RULES: dict[str, Rule] = {
    **{name: _same(name) for name in ARITY if name not in _INTERNAL},
    **{name: _on_masks(f"logical_{name}") for name in ("and", "or", "xor")},
    "invert": _on_masks("logical_not"),
    "add": _add,
    "sub": _sub,
    "mul": _mul,
    "div": _div,
    "pow": _pow,
    "clamp": _clamp,
    "clamp_min": lambda tape, input, min: _clamp(tape, input, min=min),
    "clamp_max": lambda tape, input, max: _clamp(tape, input, max=max),
    "max": _extreme("maximum"),
    "min": _extreme("minimum"),
    "where": _where,
    "self_where": lambda tape, input, condition, other: _where(tape, condition, input, other),
    "masked_fill": _masked_fill,
    "isnan": lambda tape, input: tape.apply("ne", input, input),
    "square": lambda tape, input: _pow(tape, input, 2),
    "lerp": _lerp,
    "addcmul": lambda tape, input, tensor1, tensor2, value=1: _add(
        tape, input, _mul(tape, tensor1, tensor2), alpha=value
    ),
    "zeros_like": lambda tape, input: _filled_like(tape, input, 0),
    "ones_like": lambda tape, input: _filled_like(tape, input, 1),
    "full_like": _filled_like,
    "dropout": lambda tape, input, p=0.5, training=True, _=False: (
        "dropout in training" if training else input
    ),
    "detach": _detach,
    "pos": lambda tape, input: input,
    "clone": _clone,
    "to": _to,
    "type_as": _to,
    "float": lambda tape, input: _to(tape, input, torch.float32),
    "double": lambda tape, input: _to(tape, input, torch.float64),
    "leaky_relu": _with_numbers("leaky_relu", negative_slope=0.01),
    "elu": _with_numbers("elu", alpha=1.0),
    "hardtanh": _with_numbers("hardtanh", min_val=-1.0, max_val=1.0),
    "softplus": _with_numbers("softplus", beta=1.0, threshold=20.0),
    "selu": lambda tape, input: tape.apply("elu", input, _SELU_ALPHA) * _SELU_SCALE,
    "celu": _celu,
    "softsign": lambda tape, input: input / (tape.apply("abs", input) + 1),
    "gelu": _gelu,
    "prelu": _prelu,
}

_TAKE_NUMBERS = ("leaky_relu", "elu", "hardtanh", "softplus")
_IN_PYTORCH: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(home, name) for home in (F, torch) for name in ARITY if hasattr(home, name)},
    "fma": lambda a, b, c: a * b + c,
    "where": lambda condition, a, b: torch.where(condition != 0, a, b),
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "log_sigmoid": F.logsigmoid,
    "channel_sum": lambda x: x.sum(1, keepdim=True),
}


def evaluate(
    expression: Expression, y: Tensor, operands: Sequence[Tensor], constants: Sequence[float]
) -> list[Tensor]:
    """In PyTorch, and in the type of `y`. Each result has its shape."""
    values = {"y": y} | {f"t{i}": t.to(y.dtype) for i, t in enumerate(operands)}
    for i, constant in enumerate(constants):
        values[f"c{i}"] = torch.full((), constant, dtype=torch.float64, device=y.device).to(y.dtype)
    for i, (name, first, *others) in enumerate(expression.statements):
        rest = [constants[int(one[1:])] if name in _TAKE_NUMBERS else values[one] for one in others]
        values[f"v{i}"] = _IN_PYTORCH[name](values[first], *rest).to(y.dtype)
    return [values[name].expand(y.shape) for name in expression.results]
