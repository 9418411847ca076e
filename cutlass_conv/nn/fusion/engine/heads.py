"""The part of a convolution's group that needs no expression: a scale, a bias, a residual and a
named activation. Few builds serve all of these, and the general epilogue can do them too."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import fx

from cutlass_conv.nn.fusion.engine import markers
from cutlass_conv.nn.fusion.engine.graph import arguments, aten, is_call, name_of, same, spec
from cutlass_conv.nn.fusion.engine.grouping import Group
from cutlass_conv.nn.fusion.engine.lowering import is_inlined
from cutlass_conv.nn.fusion.engine.markers import Convolution
from cutlass_conv.nn.fusion.engine.norms import step_of


@dataclass
class Head:
    members: list[Any]
    affine: list[tuple] = field(default_factory=list)  # as `fold` takes them
    residual: Any = None
    activation: str = "none"
    slope: float = 0.0
    inverse_scale: Any = None  # of the codes that it gives, which joins `affine`

    @property
    def is_affine(self) -> bool:
        return self.residual is None and self.activation == "none"

    @property
    def steps(self) -> list[str]:
        last: tuple[str, ...] = "add" * (self.residual is not None), self.activation
        last += ("quantize" * (self.inverse_scale is not None),)
        return [
            step for step in (*(one[0] for one in self.affine), *last) if step not in ("", "none")
        ]


def head_of(group: Group, constants: set[fx.Node]) -> Head:
    head, own = Head(group.members[:1]), spec(group.source)
    call = Convolution(*group.source.args)
    takes_residual = call.partial is None and not call.is_quantized
    for node in group.members[1:]:
        last = head.members[-1]
        # A positive factor may as well come before these activations.
        is_scalable = head.activation in ("none", "relu", "leaky_relu")
        only_scales = is_call(node, markers.quantize) and node.args[3] is None
        if only_scales and list(last.users) == [node] and is_scalable:
            head.inverse_scale = node.args[1]
            head.members.append(node)
            break
        is_next = list(last.users) == [node] and spec(node).dtype is own.dtype
        if not is_next or head.activation != "none":
            break
        if head.is_affine and (step := _affine_step(node, last, constants)):
            head.affine.append(step)
        elif head.is_affine and takes_residual and (residual := _residual(node, last)):
            head.residual = residual
        elif activation := _activation(node):
            head.activation, head.slope = activation
        else:
            break
        head.members.append(node)
    return head


def _other(node: Any, last: fx.Node) -> Any:
    """The second operand of a plain add or product."""
    if not is_call(node, aten.add, aten.mul) or node.kwargs or len(node.args) != 2:
        return None
    other = node.args[node.args[0] is last]
    return None if other is last else other


def _affine_step(node: Any, last: fx.Node, constants: set[fx.Node]) -> tuple | None:
    if is_call(node, markers.batch_norm):
        return step_of(node) if node.args[0] is last else None
    other, own = _other(node, last), spec(last)
    kind = "bias" if is_call(node, aten.add) else "scale"
    if type(other) in (int, float):
        return kind, other
    if other not in constants:
        return None
    shape = (*[1] * own.rank, *spec(other).shape)[-own.rank :]
    return (kind, other) if {shape[0], *shape[2:]} == {1} else None


def _residual(node: Any, last: fx.Node) -> Any:
    other = _other(node, last) if is_call(node, aten.add) else None
    is_alike = spec(other) and spec(other).dtype is spec(last).dtype and not is_inlined(other)
    return other if is_alike and same(spec(other).shape, spec(last).shape) else None


def _activation(node: Any) -> tuple[str, float] | None:
    if is_call(node, aten.relu, aten.silu, aten.hardswish):
        return name_of(node), 0.0
    if not is_call(node, aten.hardtanh, aten.leaky_relu, aten.gelu):
        return None
    given = arguments(node)
    if is_call(node, aten.hardtanh):
        return ("relu6", 0.0) if (given["min_val"], given["max_val"]) == (0, 6) else None
    if is_call(node, aten.gelu):
        return ("gelu", 0.0) if given["approximate"] == "none" else None
    return "leaky_relu", float(given["negative_slope"])
