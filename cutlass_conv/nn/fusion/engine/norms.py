"""Norms as moments and pointwise steps, whether a layer computes them or the model's own code."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.nn import functional as F

from cutlass_conv.nn.fusion.engine import markers
from cutlass_conv.nn.fusion.engine.formats import RESHAPES
from cutlass_conv.nn.fusion.engine.graph import (
    Graph,
    Spec,
    arguments,
    aten,
    is_call,
    is_image,
    same,
    spec,
)
from cutlass_conv.nn.fusion.engine.lowering import REDUCTIONS, is_elementwise, reduced_axes
from cutlass_conv.nn.fusion.engine.neighbours import next_to_convolutions
from cutlass_conv.nn.fusion.engine.simplifying import only_result, widened_from
from cutlass_conv.nn.fusion.report import Obstacle
from cutlass_conv.nn.fusion.runtime import wide_type

_MEAN, _VARIANCE = 0, 1
_LAST_AXIS_NORMS = aten.native_layer_norm, *filter(None, [getattr(aten, "_fused_rms_norm", None)])


def decompose(graph: Graph) -> None:
    near = next_to_convolutions(graph)
    for node in graph.nodes(aten.var_mean.correction):
        if node.args[0] in near or is_call(node.args[0], *RESHAPES):
            _split_var_mean(graph, node)
    graph.prune()
    for node in graph.nodes(*RESHAPES, aten.permute, aten.transpose):
        if node.args[0] in near and spec(node) and not node.meta.get("is_exact"):
            (_undo_grouping if is_call(node, *RESHAPES) else _undo_permutation)(graph, node)
    graph.prune()

    near, measured = next_to_convolutions(graph), _Measured(graph)
    leading = _leading_to_convolutions(graph)
    for node in graph.nodes(aten._native_batch_norm_legit_no_training.default):
        if (result := only_result(node)) in near:
            near.add(_batch_norm(graph, node, result))
    for node in graph.nodes(aten.native_group_norm.default):
        result, given = only_result(node), arguments(node)
        if result in near and type(given["eps"]) is float and type(given["group"]) is int:
            near.add(_group_norm(graph, measured, given, result))
        elif result is not None:
            settings = given["group"], given["weight"], given["bias"], given["eps"]
            graph.replace(result, F.group_norm, given["input"], *settings)
            for stale in (*node.users, node):
                graph.fx.erase_node(stale)
        else:
            node.update_arg(0, graph.add(node, aten.contiguous.default, node.args[0]))
    for node in graph.nodes(aten.native_group_norm_backward.default):
        node.args = (
            *(graph.add(node, aten.contiguous.default, t) for t in node.args[:2]),
            *node.args[2:],
        )
    for node in graph.nodes(aten.mean.dim, aten.var.correction, aten.std.correction):
        source = node.args[0]
        is_spatial = is_image(source) and reduced_axes(node) == [*range(2, spec(source).rank)]
        # A last pooling reads a small tensor, and is not worth a build.
        is_wanted = node in leading or not is_call(node, aten.mean) or _is_reused(source)
        if "groups" in node.meta or (is_spatial and source in near and is_wanted and spec(node)):
            _spatial_reduction(graph, measured, node)
        elif is_spatial and source in near:
            node.meta["is_last_pooling"] = True
    graph.prune()


class _Measured:
    """One `moments` for each tensor and grouping."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._found = graph, dict[tuple, fx.Node]()

    def __call__(self, at: fx.Node, source: fx.Node, groups: int, which: int) -> fx.Node:
        graph, source = self._graph, widened_from(source)
        own = spec(source)
        wide = own._replace(dtype=wide_type(own.dtype))
        if (source, groups) not in self._found:
            gives = wide._replace(shape=(2, *own.shape[:2]))
            self._found[source, groups] = graph.add(
                at, markers.moments, source, groups, gives=gives
            )
        elif at < self._found[source, groups]:
            at.prepend(self._found[source, groups])
        gives = wide._replace(shape=own.per_image)
        return graph.add(
            at, markers.moment, self._found[source, groups], which, own.rank, gives=gives
        )


def _leading_to_convolutions(graph: Graph) -> set[fx.Node]:
    found = set[fx.Node]()
    for node in reversed(graph.fx.nodes):
        if node in found or is_call(node, markers.convolution):
            found.update(node.all_input_nodes)
    return found


def _is_reused(source: fx.Node) -> bool:
    return len(source.users) > 1 or _squared(source) is not None


def per_channel(graph: Graph, at: fx.Node, vector: Any, rank: int) -> Any:
    if vector is None or spec(vector).rank == 0:
        return vector
    shape = spec(vector).shape[-1], *[1] * (rank - 2)
    return graph.add(
        at, aten.reshape.default, vector, shape, gives=spec(vector)._replace(shape=shape)
    )


def _batch_norm(graph: Graph, node: Any, result: fx.Node) -> fx.Node:
    input, gain, bias, mean, variance, _, eps = node.args
    own, step = spec(result), ("batch norm", mean, variance, gain, bias, eps)
    like = mean if spec(mean).dtype.itemsize >= own.dtype.itemsize else input
    both = graph.add(result, markers.folded, like, own.shape[1], None, [step])
    gives = Spec(own.shape[1:2], wide_type(spec(like).dtype), own.device)
    vectors = (graph.add(result, operator.getitem, both, i, gives=gives) for i in range(2))
    operands = [per_channel(graph, result, vector, own.rank) for vector in vectors]
    return graph.replace(result, markers.batch_norm, input, *operands)


def step_of(batch_norm: Any) -> tuple:
    """A `markers.batch_norm` as `folded` takes it."""
    return batch_norm.args[1].args[0].args[0].args[3][0]


def _group_norm(
    graph: Graph, measured: _Measured, given: dict[str, Any], result: fx.Node
) -> fx.Node:
    input, rank = given["input"], spec(result).rank
    moments = [measured(result, input, given["group"], which) for which in (_MEAN, _VARIANCE)]
    vectors = [per_channel(graph, result, given[name], rank) for name in ("weight", "bias")]
    return graph.replace(result, markers.group_norm, input, *moments, *vectors, given["eps"])


def _split_var_mean(graph: Graph, node: Any) -> None:
    given = arguments(node)
    for user in list(node.users) if given["dim"] else ():
        is_mean = user.args[1] == 1
        new = graph.replace(
            user, aten.mean.dim if is_mean else aten.var.correction, *node.args[:1], given["dim"]
        )
        new.kwargs = {key: given[key] for key in ("correction", "keepdim")[is_mean:]}


def _squared(node: Any) -> Any:
    is_power = is_call(node, aten.pow.Tensor_Scalar) and node.args[1] == 2
    is_product = is_call(node, aten.mul.Tensor) and node.args[0] is node.args[1]
    return node.args[0] if is_power or is_product else None


def _spatial_reduction(graph: Graph, measured: _Measured, node: Any) -> None:
    source, own = node.args[0], spec(node)
    groups = node.meta.get("groups", spec(source).shape[1])

    def then(target: Callable[..., Any], first: fx.Node, *rest: Any) -> fx.Node:
        new = graph.add(node, target, first, *rest, gives=spec(first))
        new.meta["why"] = Obstacle.SMALL
        return new

    if not is_call(node, aten.mean):
        value = measured(node, source, groups, _VARIANCE)
        if (correction := arguments(node)["correction"]) != 0:
            count = graph.size(math.prod(spec(source).shape[1:]) // groups)
            value = then(_corrected, value, count, 1 if correction is None else correction)
        value = then(aten.sqrt.default, value) if is_call(node, aten.std) else value
    elif (root := _squared(source)) is None or not is_image(root):
        value = measured(node, source, groups, _MEAN)
    elif (
        is_call(root, aten.sub.Tensor)
        and not root.kwargs
        and _is_mean_of(root.args[1], root.args[0], groups)
    ):
        value = measured(node, root.args[0], groups, _VARIANCE)
    else:
        mean, variance = (measured(node, root, groups, which) for which in (_MEAN, _VARIANCE))
        value = then(aten.addcmul.default, variance, mean, mean)
    if not same(own.shape, spec(value).shape):
        value = graph.add(
            node,
            aten.reshape.default,
            value,
            graph.size(own.shape),
            gives=spec(value)._replace(shape=own.shape),
        )
    if own.dtype is not spec(value).dtype:
        value = graph.add(node, aten._to_copy.default, value, gives=own)
        value.kwargs, value.meta["why"] = {"dtype": own.dtype}, Obstacle.SMALL
    graph.forward(node, value)


def _corrected(variance: torch.Tensor, count: int, correction: float) -> torch.Tensor:
    return variance * count / max(count - correction, 0)


def _is_mean_of(mean: Any, source: Any, groups: int) -> bool:
    mean = mean.args[0] if is_call(mean, aten._to_copy) else mean
    if not is_call(mean, markers.moment) or mean.args[1] != _MEAN:
        return False
    return mean.args[0].args == (widened_from(source), groups)


def _region(entry: Any, is_exit: Callable[[Any], bool], is_inner: Callable[[Any], bool]) -> Any:
    """The nodes from `entry` on and their exits, if they reduce and have no other users."""
    inner, exits = [entry], []
    for node in inner:
        for user in node.users:
            if is_exit(user):
                exits.append(user)
            elif not is_inner(user) or len(inner) > 64:
                return None
            elif user not in inner:
                inner.append(user)
    has_reduction = any(is_call(node, *REDUCTIONS, *_LAST_AXIS_NORMS) for node in inner)
    return (inner, exits) if exits and has_reduction else None


def _undo_grouping(graph: Graph, entry: Any) -> None:
    """GroupNorm by hand works on a view of N x G x the rest. Make it work on the image."""
    image, grouped = spec(entry.args[0]), spec(entry)
    groups = grouped.shape[1] if grouped.rank > 2 else None
    if (
        type(groups) is not int
        or image.shape[1] % groups
        or not same(grouped.shape[:1], image.shape[:1])
    ):
        return

    def is_whole(node: Any) -> bool:
        return same(spec(node).shape, grouped.shape)

    def is_inner(node: Any) -> bool:
        if not spec(node) or not (is_whole(node) or same(spec(node).shape, grouped.per_image)):
            return False
        if is_call(node, aten.mean.dim, aten.var.correction, aten.std.correction):
            return is_whole(node.args[0]) and reduced_axes(node) == [*range(2, grouped.rank)]
        return is_elementwise(node)

    found = _region(
        entry,
        lambda user: (
            is_call(user, *RESHAPES) and is_whole(user.args[0]) and not user.meta.get("is_exact")
        ),
        is_inner,
    )
    if found is None or not all(
        set(node.all_input_nodes) <= set(found[0]) for node in found[0][1:]
    ):
        return
    for node in found[0][1:]:
        if is_call(node, *REDUCTIONS):
            node.meta["groups"] = groups
            _set_axes(node, list(range(2, image.rank)))
        shape = image.shape if is_whole(node) else image.per_image
        node.meta["spec"] = spec(node)._replace(shape=shape)
    graph.forward(entry, entry.args[0])
    for node in found[1]:
        if same(spec(node).shape, image.shape):
            graph.forward(node, node.args[0])


def _order(node: Any) -> list[int] | None:
    """The permutation that a node applies."""
    if (
        not is_call(node, aten.permute, aten.transpose)
        or not spec(node)
        or node.meta.get("is_exact")
    ):
        return None
    rank = spec(node).rank
    if is_call(node, aten.permute):
        return [axis % rank for axis in node.args[1]]
    a, b = (axis % rank for axis in node.args[1:])
    return [{a: b, b: a}.get(axis, axis) for axis in range(rank)]


def _undo_permutation(graph: Graph, entry: Any) -> None:
    """A norm over the last axis, between two permutations, becomes one over the channels."""
    order, rank = _order(entry), spec(entry).rank
    if order is None or order[-1] != 1:
        return
    back = [order.index(axis) for axis in range(rank)]

    def is_inner(node: Any) -> bool:
        if is_call(node, *_LAST_AXIS_NORMS):
            return len(node.args[1]) == 1 and only_result(node) is not None
        if is_call(node, *REDUCTIONS):
            return reduced_axes(node) == [rank - 1] and arguments(node)["keepdim"]
        return is_call(node, operator.getitem) or (is_elementwise(node) and spec(node).rank == rank)

    if (found := _region(entry, lambda user: _order(user) == back, is_inner)) is None:
        return
    inner, exits = found
    outer = {one for node in inner[1:] for one in node.all_input_nodes} - set(inner)
    if not all(spec(one) and spec(one).rank <= 1 for one in outer):
        return
    for node in inner[1:]:
        for one in outer.intersection(node.all_input_nodes):
            node.replace_input_with(one, per_channel(graph, node, one, rank))
        if spec(node):
            node.meta["spec"] = spec(node)._replace(shape=tuple(spec(node).shape[i] for i in back))
        if is_call(node, *REDUCTIONS):
            _set_axes(node, [1])
    for node in [node for node in inner if is_call(node, *_LAST_AXIS_NORMS)]:
        given, result = arguments(node), only_result(node)
        eps = (
            torch.finfo(wide_type(spec(result).dtype)).eps if given["eps"] is None else given["eps"]
        )
        if "bias" in given:
            graph.replace(
                result, markers.layer_norm, given["input"], given["weight"], given["bias"], eps
            )
        else:
            graph.replace(result, markers.rms_norm, given["input"], given["weight"], eps)
    for node in (entry, *exits):
        graph.forward(node, node.args[0])


def _set_axes(node: Any, axes: list[int]) -> None:
    given = arguments(node)
    node.args, node.kwargs = (given.pop("self"),), given | {"dim": axes}
