"""Rules for the operators that autograd puts in the backward pass of an activation."""

from __future__ import annotations

import math
from typing import Any

from cutlass_conv.ops.epilogues.rules import Rule

_TANH_SCALE, _TANH_CUBE = 2 * math.sqrt(2 / math.pi), 0.044715


def _where(tape: Any, *given: Any) -> Any:
    return tape.apply("where", *given)


def _gated(gate: Any, slope: Any) -> Any:
    """The derivative of x * sigmoid(f(x)), where `slope` is x * f'(x)."""
    return gate * (1 + slope * (1 - gate))


def _gelu(tape: Any, gradient: Any, x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        scaled, cube = x * _TANH_SCALE, x * x * _TANH_CUBE
        return gradient * _gated((scaled * (1 + cube)).sigmoid(), scaled * (1 + 3 * cube))
    density = (x * x * -0.5).exp() * (2 * math.pi) ** -0.5
    return gradient * ((x * 0.5**0.5).erf() * 0.5 + 0.5 + x * density)


def _elu(
    tape: Any,
    gradient: Any,
    alpha: float,
    scale: float,
    input_scale: float,
    is_result: bool,
    x: Any,
) -> Any:
    below = x + alpha * scale if is_result else (x * input_scale).exp() * (alpha * scale)
    return gradient * _where(tape, x <= 0, below * input_scale, scale + 0.0)


def _mish(tape: Any, gradient: Any, x: Any) -> Any:
    gate = x.exp().log1p().tanh()
    return gradient * (gate + x * x.sigmoid() * (1 - gate * gate))


_BY_ACTIVATION: dict[str, Rule] = {
    "threshold": lambda tape, gradient, x, low: _where(tape, x <= low, 0.0, gradient),
    "hardtanh": lambda tape, gradient, x, low, high: _where(
        tape, (x <= low) | (x >= high), 0.0, gradient
    ),
    "leaky_relu": lambda tape, gradient, x, slope, is_result: _where(
        tape, x > 0, gradient, gradient * slope
    ),
    "hardsigmoid": lambda tape, gradient, x: _where(
        tape, (x > -3) & (x < 3), gradient * (1 / 6), 0.0
    ),
    "hardswish": lambda tape, gradient, x: _where(
        tape, x <= -3, 0.0, _where(tape, x < 3, gradient * (x * (1 / 3) + 0.5), gradient)
    ),
    "softplus": lambda tape, gradient, x, beta, threshold: _where(
        tape, x * beta > threshold, gradient, gradient * (x * beta).sigmoid()
    ),
    "sigmoid": lambda tape, gradient, y: gradient * (1 - y) * y,
    "tanh": lambda tape, gradient, y: gradient * (1 - y * y),
    "silu": lambda tape, gradient, x: gradient * _gated(x.sigmoid(), x),
    "native_dropout": lambda tape, gradient, mask, scale: gradient * mask * scale,
    "gelu": _gelu,
    "elu": _elu,
    "mish": _mish,
}
DERIVATIVES = {f"{name}_backward": rule for name, rule in _BY_ACTIVATION.items()}
