"""Memory formats. Values stay channels-last, and get PyTorch's strides back where those can show:
in a result, and in an operand of an operator that is not known to take any."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import fx

from cutlass_conv.nn.fusion import steps
from cutlass_conv.nn.fusion.engine import markers
from cutlass_conv.nn.fusion.engine.derivatives import DERIVATIVES
from cutlass_conv.nn.fusion.engine.graph import (
    Graph,
    arguments,
    aten,
    hint,
    is_call,
    is_pure,
    is_view,
    name_of,
    same,
    set_origin,
    spec,
)
from cutlass_conv.ops.channels_last import axis_order, channels_last_order
from cutlass_conv.ops.geometry import memory_format

RESHAPES = aten.view.default, aten._unsafe_view.default, aten.reshape.default
# By name, the operators besides the pointwise ones that give the same values for any strides.
_NAMED = """
alias detach expand permute select slice split split_with_sizes squeeze t transpose unbind unsqueeze
cat stack clone to_copy constant_pad_nd flip roll repeat index slice_backward select_backward
sum mean var std var_mean amax amin max min argmax linalg_vector_norm softmax log_softmax
mm addmm bmm native_layer_norm native_layer_norm_backward fused_rms_norm prelu_kernel where glu
native_batch_norm_legit native_batch_norm_legit_functional native_batch_norm_legit_no_training
native_batch_norm_backward interpolate interpolate_backward pixel_shuffle pixel_unshuffle
hardswish hardsigmoid hardtanh leaky_relu elu gelu softplus mish masked_fill channel_shuffle
zeros_like ones_like full_like new_zeros new_ones new_full
"""
_WITH_BACKWARD = (
    *(f"{kind}_pad{n}d" for kind in ("reflection", "replication") for n in (1, 2, 3)),
    *(f"{kind}_pool{n}d" for kind in ("avg", "adaptive_avg", "adaptive_max") for n in (2, 3)),
    *(f"max_pool{n}d_with_indices" for n in (2, 3)),
    "native_group_norm",  # `norms` takes it over, or else copies its operands if it must
)
_ANY_STRIDES = {
    *_NAMED.split(),
    *DERIVATIVES,
    *(name + suffix for name in _WITH_BACKWARD for suffix in ("", "_backward")),
}


def takes_any_strides(node: Any) -> bool:
    if is_call(node, operator.getitem):
        return takes_any_strides(node.args[0])
    if not is_pure(node) or node.meta.get("is_exact"):
        return False
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_pointwise or name_of(node) in _ANY_STRIDES or is_call(node, *RESHAPES, *markers.ALL)


def protect(graph: Graph) -> None:
    """Put a `restride` wherever strides can show. Views of it are made again, as they were."""
    exact: dict[fx.Node, fx.Node] = {}

    def exactly(node: Any, user: fx.Node) -> fx.Node:
        if node not in exact:
            exact[node] = node
            if takes_any_strides(node) and is_view(node):
                base = exactly(node.args[0], user)
                with graph.fx.inserting_before(user):
                    exact[node] = graph.fx.node_copy(node)
                exact[node].update_arg(0, base)
                exact[node].meta["is_exact"] = True
                set_origin(exact[node], user)
            elif takes_any_strides(node) and spec(node):
                given = node, axis_order(node.meta["val"]), False
                exact[node] = graph.add(user, steps.restride, *given, gives=spec(node))
                exact[node].meta["val"] = node.meta["val"]
            else:
                node.meta["is_claimed"] = True  # it may be a result itself
        return exact[node]

    for node in graph.nodes(aten.sym_size, aten.sym_stride, aten.sym_numel):
        if graph.knows(node.meta["val"]) and isinstance(
            size := graph.size(node.meta["val"]), fx.Node
        ):
            graph.forward(node, size)
    for node in graph.nodes():
        if not (
            takes_any_strides(node) or is_call(node, aten.sym_size, aten.copy_, operator.getitem)
        ):
            for operand in node.all_input_nodes:
                node.replace_input_with(operand, exactly(operand, node))
    graph.prune()


def finish(graph: Graph) -> None:
    """Let each `view` copy if it must, and each `restride` if its input is not its own."""
    for node in graph.nodes(*RESHAPES):
        if not node.meta.get("is_exact"):
            node.target = aten.reshape.default
    claimed = {node for node in graph.nodes() if "is_claimed" in node.meta}
    for node in graph.nodes(steps.restride):
        value = node.args[0]
        is_shared = value in claimed or value.op != "call_function" or is_view(value)
        node.update_arg(2, is_shared or "must_copy" in node.meta)
        claimed.add(value)
        if is_call(value, aten._to_copy) and len(value.users) == 1:
            set_format(value, node.args[1])


def set_format(cast: fx.Node, order: tuple[int, ...]) -> None:
    """Let a cast give its result this order of axes, if PyTorch has a name for it."""
    if order == tuple(range(len(order))):
        cast.update_kwarg("memory_format", torch.contiguous_format)
    elif len(order) in (4, 5) and order == channels_last_order(len(order)):
        cast.update_kwarg("memory_format", memory_format(len(order), True))


def fastest_axes(graph: Graph) -> dict[fx.Node, int | None]:
    """The axis along which each value's elements will be adjacent, as far as that can be told."""
    found: dict[fx.Node, int | None] = {}
    for node in graph.nodes():
        if spec(node) is not None:
            found[node] = _fastest(node, found)
    return found


def _fastest(node: Any, found: dict[fx.Node, int | None]) -> int | None:
    own = spec(node)
    source = node.args[0] if is_call(node, operator.getitem) else node
    if is_call(node, markers.convolution) or "is_channels_last" in node.meta:
        return 1
    if node.op == "placeholder":
        return node.meta.get("fastest_axis", _traced(node))  # a value that the forward pass saved
    inputs = [one for one in source.all_input_nodes if one in found]
    if not (inputs and takes_any_strides(node)):
        return _traced(node)
    if is_view(node):
        axis = found[inputs[0]]
        return None if axis is None else moved_axis(node, spec(inputs[0]).shape, axis)
    if is_call(node, aten.mm, aten.addmm, aten.bmm) or is_call(source, aten.native_layer_norm):
        return own.rank - 1
    alike = [one for one in inputs if spec(one).rank == own.rank]
    axes = [found[one] for one in alike if same(spec(one).shape, own.shape)] or [
        found[one] for one in alike
    ]
    return 1 if 1 in axes else next(iter(axes), None)


def _traced(node: fx.Node) -> int | None:
    value = node.meta.get("val")
    steps = zip(value.shape, value.stride(), strict=True) if value is not None else ()
    return next((i for i, (n, step) in enumerate(steps) if hint(step) == 1 < hint(n)), None)


def moved_axis(view: Any, before: tuple, axis: int) -> int | None:
    """Where an axis of a view's input lies in the view, if it is still whole."""
    after, rank = spec(view).shape, len(before)
    if is_call(view, aten.permute):
        return [one % rank for one in view.args[1]].index(axis)
    if is_call(view, aten.transpose, aten.t):
        a, b = (one % rank for one in view.args[1:] or (0, 1))
        return {a: b, b: a}.get(axis, axis)
    if is_call(view, aten.select):
        gone = arguments(view)["dim"] % rank
        return None if gone == axis else axis - (gone < axis)
    if not is_call(view, *RESHAPES, aten.squeeze, aten.unsqueeze):
        return axis + len(after) - rank
    wanted = math.prod(before[:axis]), before[axis]
    return next((i for i, n in enumerate(after) if same((math.prod(after[:i]), n), wanted)), None)
