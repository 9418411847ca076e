"""From ATen's pointwise operators to an `Expression`, by the rules of users' epilogues."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from cutlass_conv.errors import UnsupportedError
from cutlass_conv.expression import FORMAT_VERSION
from cutlass_conv.nn.fusion.engine import markers
from cutlass_conv.nn.fusion.engine.derivatives import DERIVATIVES
from cutlass_conv.nn.fusion.engine.graph import (
    CodeSpec,
    arguments,
    aten,
    is_call,
    is_pure,
    name_of,
    spec,
)
from cutlass_conv.nn.fusion.report import Obstacle
from cutlass_conv.ops.epilogues.rules import ALIASES, RULES, Rule
from cutlass_conv.ops.epilogues.tracing import Tape, Value
from cutlass_conv.ops.operator import DTYPES

REDUCTIONS = (
    aten.sum.dim_IntList,
    aten.mean.dim,
    aten.var.correction,
    aten.std.correction,
    aten.linalg_vector_norm.default,
)
# Their results jump where a 16-bit operand is rounded, which a fused one is not.
_NEED_ROUNDING = ("eq", "ne", "floor", "ceil", "trunc", "round")
_NOT_ELEMENTWISE = ("max", "min", "dropout", "zeros_like", "ones_like", "full_like", "prelu", "to")


def _elu(tape: Any, input: Any, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    below = tape.apply("elu", input * input_scale if input_scale != 1 else input, alpha)
    result = below if input_scale == 1 else tape.apply("where", input > 0, input, below)
    return result * scale if scale != 1 else result


def _affine(result: Any, gain: Any, bias: Any) -> Any:
    result = result if gain is None else result * gain
    return result if bias is None else result + bias


def _group_norm(
    tape: Any, input: Any, mean: Any, variance: Any, gain: Any, bias: Any, eps: float
) -> Any:
    return _normalize(tape, input, mean, (variance + eps).rsqrt(), gain, bias)


def _normalize(tape: Any, input: Any, mean: Any, rstd: Any, gain: Any, bias: Any) -> Any:
    """All that is the same at every pixel comes first, so that a kernel can hoist it."""
    factor = _affine(rstd, gain, None)
    return (
        (input - mean) * factor if bias is None else tape.apply("fma", input - mean, factor, bias)
    )


def _normalize_backward(
    tape: Any, gradient: Any, rstd: Any, gain: Any, through_moments: tuple, dtype: torch.dtype
) -> Any:
    factor = _affine(rstd, gain, None)
    if not through_moments:
        return gradient * factor
    input, mean, slope, offset = through_moments
    return tape.apply("fma", gradient, factor, tape.apply("fma", input - mean, slope, offset))


def _quantize(tape: Any, input: Any, inverse: Any, dtype: torch.dtype, offset: Any = None) -> Any:
    return (input if offset is None else input - offset) * inverse


def _dequantize(tape: Any, codes: Any, scale: Any, dtype: torch.dtype, offset: Any = None) -> Any:
    return codes * scale if offset is None else tape.apply("fma", codes, scale, offset)


def _layer_norm(tape: Any, input: Any, gain: Any, bias: Any, eps: float) -> Any:
    return _affine(_rms_norm(tape, input - tape.mean(input), gain, eps), None, bias)


def _rms_norm(tape: Any, input: Any, gain: Any, eps: float) -> Any:
    return _affine(input * (tape.mean(input * input) + eps).rsqrt(), gain, None)


_RULES: dict[str, Rule] = {
    **{name: rule for name, rule in RULES.items() if name not in _NOT_ELEMENTWISE},
    **DERIVATIVES,
    "elu": _elu,
    "rsub": lambda tape, input, other, alpha=1: RULES["sub"](tape, other, input, alpha=alpha),
    "prelu_kernel": lambda tape, input, weight: tape.apply(
        "where", input > 0, input, input * weight
    ),
    "to_copy": lambda tape, input, **_: Value(tape, input.name),
    "batch_norm": lambda tape, *operands: tape.apply("fma", *operands),
    "group_norm": _group_norm,
    "normalize": _normalize,
    "normalize_backward": _normalize_backward,
    "quantize": _quantize,
    "dequantize": _dequantize,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
}


def _rule_of(node: fx.Node) -> Rule | None:
    if not is_pure(node) or is_call(node, aten.dequantize):
        return None
    return _RULES.get(ALIASES.get(name_of(node), name_of(node)))


def is_elementwise(node: Any) -> bool:
    """Whether each result comes from the operands' values at its own place."""
    is_one = spec(node) is not None and _rule_of(node) is not None
    return is_one and not is_call(node, markers.layer_norm, markers.rms_norm)


def is_inlined(node: Any) -> bool:
    """Whether a launch that needs it computes it again, so that it is never stored."""
    return "is_inlined" in node.meta


def reduced_axes(node: Any) -> list[int]:
    source = spec(node.args[0])
    return (
        sorted(axis % source.rank for axis in arguments(node)["dim"] or ())
        if source and source.rank
        else []
    )


def sums_channels(node: Any) -> bool:
    if is_call(node, *REDUCTIONS):
        given = arguments(node)
        return reduced_axes(node) == [1] and given["keepdim"] and given.get("ord", 2) == 2
    return is_call(node, markers.layer_norm, markers.rms_norm)


class Lowering(Tape):
    """The expression of some nodes, in which `source` is `y` and other inputs are operands."""

    def __init__(self, source: fx.Node) -> None:
        is_double = spec(source).dtype is torch.float64
        super().__init__(torch.float64 if is_double else torch.float32, None)
        self._own, self._values = spec(source), {source: Value(self, "y")}
        self.operands: list[fx.Node] = []

    def take(self, node: Any) -> Obstacle | None:
        """Add a node, or say why that cannot be done. The lowering is then of no more use."""
        if obstacle := self._obstacle(node):
            return obstacle
        for one in filter(is_inlined, node.all_input_nodes):
            if one not in self._values and (obstacle := self.take(one)):
                return obstacle
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._value)
        try:
            if is_call(node, *REDUCTIONS):
                result = self._reduction(node, args[0])
            elif is_call(node, aten.div) and not kwargs and self._may_invert(node.args[1]):
                result = args[0] * self.apply("reciprocal", args[1])
            else:
                result = _rule_of(node)(self, *args, **kwargs)  # type: ignore[misc]
        except (TypeError, UnsupportedError):
            return Obstacle.UNKNOWN_FUNCTION
        if isinstance(result, str) or result.is_mask != (spec(node).dtype is torch.bool):
            return Obstacle.UNKNOWN_FUNCTION
        self._values[node] = result
        return None

    def text(self, results: list[fx.Node]) -> str:
        """Empty if the source itself is all."""
        last = " ".join(["return", *(self._values[node].name for node in results)])
        is_trivial = last == "return y" and not self.statements
        return "" if is_trivial else ";".join([str(FORMAT_VERSION), *self.statements, last])

    def mean(self, value: Value) -> Value:
        return self.apply("mul", self.apply("channel_sum", value), 1 / self._own.shape[1])

    def _obstacle(self, node: Any) -> Obstacle | None:
        if not (is_elementwise(node) or (sums_channels(node) and spec(node))):
            return Obstacle.UNKNOWN_FUNCTION
        if not all(map(spec, node.all_input_nodes)):
            return Obstacle.SIZE_OPERAND
        for one in map(spec, (node, *node.all_input_nodes)):
            is_too_wide = one.dtype is torch.float64 is not self.dtype
            is_known = one.dtype in (*DTYPES, torch.bool) or isinstance(one, CodeSpec)
            if not is_known or one.device != self._own.device or is_too_wide:
                return Obstacle.DTYPE
        is_cast = is_call(node, aten._to_copy)
        if is_cast and spec(node).dtype is torch.bool:
            return Obstacle.DTYPE
        is_stepped = name_of(node) in _NEED_ROUNDING or node.kwargs.get("rounding_mode")
        return Obstacle.ROUNDING if is_stepped and self._own.dtype.itemsize == 2 else None

    def _may_invert(self, divisor: Any) -> bool:
        """A division takes many instructions, and a 16-bit result does not show the difference."""
        if self._own.dtype.itemsize > 2:
            return False
        if isinstance(divisor, fx.Node):
            return divisor in self._values and spec(divisor).shape[1:2] == (1,)
        return 2**-60 < abs(divisor) < 2**60

    def _value(self, node: fx.Node) -> Any:
        if node not in self._values:
            self._values[node] = Value(
                self, f"t{len(self.operands)}", spec(node).dtype is torch.bool
            )
            self.operands.append(node)
        return self._values[node]

    def _reduction(self, node: Any, value: Any) -> Value:
        if is_call(node, aten.sum, aten.mean):
            return (
                self.mean(value) if is_call(node, aten.mean) else self.apply("channel_sum", value)
            )
        if is_call(node, aten.linalg_vector_norm):
            return self.apply("sqrt", self.apply("channel_sum", value * value))
        centered, correction = value - self.mean(value), arguments(node)["correction"]
        count = self._own.shape[1] - (1 if correction is None else correction)
        variance = self.apply("div", self.apply("channel_sum", centered * centered), max(count, 0))
        return self.apply("sqrt", variance) if is_call(node, aten.std) else variance
