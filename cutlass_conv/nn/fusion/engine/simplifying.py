"""Dropping the steps that change no value, and those that repeat another."""

from __future__ import annotations

import operator
from itertools import accumulate
from typing import Any

import torch
from torch import fx

from cutlass_conv.nn.fusion import steps
from cutlass_conv.nn.fusion.engine import markers
from cutlass_conv.nn.fusion.engine.formats import RESHAPES, takes_any_strides
from cutlass_conv.nn.fusion.engine.graph import (
    Graph,
    arguments,
    aten,
    base_of,
    hint,
    is_call,
    is_image,
    is_view,
    number,
    same,
    spec,
)
from cutlass_conv.nn.fusion.engine.interpolation import INTERPOLATE, INTERPOLATE_BACKWARD

_NEUTRAL = {aten.mul: 1, aten.div: 1, aten.add: 0, aten.sub: 0}
# Up to here, PyTorch's floating-point index of the nearest pixel is the exact one.
_LARGEST_FACTOR = 8


def simplify(graph: Graph, saves: bool = False) -> None:
    """If the graph `saves` values for a backward pass, none may come to share memory with an input
    or a result, which the caller is free to change."""
    for node in graph.nodes(aten.split, aten.split_with_sizes):
        _split_into_slices(graph, node)
    for node in graph.nodes(INTERPOLATE):
        _recognize_upsampling(graph, node)
    for node in graph.nodes(INTERPOLATE_BACKWARD):
        node.target = markers.interpolate_backward
    for node in graph.nodes(aten.div.Scalar):
        _divide_before_expanding(graph, node)

    seen: dict[tuple, fx.Node] = {}
    for node in graph.nodes():
        if not (takes_any_strides(node) and spec(node)):
            continue
        if is_call(node, aten.cat):
            _flatten_cat(node)
        equal = _unchanged_input(graph, node)
        if equal and saves and not is_view(node) and _is_outside(base_of(equal)):
            equal = None
        place = node.meta.get("partitioner_tag"), node.meta.get("recompute")
        equal = equal or seen.setdefault((node.target, repr((node.args, node.kwargs)), place), node)
        if equal is not node:
            if saves and not is_view(node):
                for one in (*_restrides(node), *_restrides(base_of(equal))):
                    one.meta["must_copy"] = True
            graph.forward(node, equal)
    graph.prune()


def _is_outside(node: fx.Node) -> bool:
    return node.op != "call_function" or "is_claimed" in node.meta


def _restrides(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if is_call(user, steps.restride)]


def _divide_before_expanding(graph: Graph, node: Any) -> None:
    """The gradient of a mean then stays small."""
    expanded, divisor = node.args
    if is_call(expanded, aten.expand) and spec(node) and spec(small := expanded.args[0]):
        gives = spec(small)._replace(dtype=spec(node).dtype)
        quotient = graph.add(node, aten.div.Scalar, small, divisor, gives=gives)
        graph.replace(node, aten.expand.default, quotient, expanded.args[1])


def only_result(node: fx.Node) -> Any:
    """The user that takes the first of an operator's results, if no other result is used."""
    users = [user for user in node.users if user.users]
    is_first = len(users) == 1 and is_call(users[0], operator.getitem) and users[0].args[1] == 0
    return users[0] if is_first and not node.meta.get("is_exact") else None


def widened_from(node: Any) -> Any:
    """The input of a cast that loses nothing, or else the node."""
    if not is_call(node, aten._to_copy) or not spec(node) or not spec(source := node.args[0]):
        return node
    ours, theirs = spec(node), spec(source)
    is_wider = theirs.dtype.is_floating_point and ours.dtype in (torch.float32, torch.float64)
    is_wider = is_wider and ours.dtype.itemsize > theirs.dtype.itemsize
    return source if is_wider and ours.device == theirs.device else node


def _unchanged_input(graph: Graph, node: Any) -> Any:
    """An earlier node that has this one's value."""
    first: Any = node.args[0] if node.args else None
    if is_call(node, aten.cat) and len(first) == 1:
        first = first[0]
    elif is_call(node, aten.expand) and all(_broadcasts(user, node) for user in node.users):
        return first
    elif is_call(node, aten._to_copy):
        if is_call(first, markers.upsample) and len(first.users) == 1:
            narrow = widened_from(first.args[0])
            if spec(narrow)[1:] == spec(node)[1:]:
                return graph.add(node, markers.upsample, narrow, first.args[1], gives=spec(node))
        first = widened_from(first)
    elif is_call(node, aten.constant_pad_nd):
        first = None if any(node.args[1]) else first
    elif is_call(node, *_NEUTRAL):
        is_neutral = type(node.args[1]) in (int, float) and not node.kwargs
        first = (
            first if is_neutral and node.args[1] == _NEUTRAL[node.target.overloadpacket] else None
        )
    elif not is_call(node, aten.clone, aten.alias, aten.detach, aten.slice, aten.expand, *RESHAPES):
        return None
    ours, theirs = spec(node), spec(first)
    return first if theirs and ours[1:] == theirs[1:] and same(ours.shape, theirs.shape) else None


def _broadcasts(user: Any, expanded: Any) -> bool:
    """Whether `user` would give the same for the tensor that was expanded."""
    if torch.Tag.pointwise not in getattr(user.target, "tags", ()) or not spec(user):
        return False
    others = (spec(one) for one in user.all_input_nodes if not is_call(one, aten.expand))
    has_shape = any(one and same(one.shape, spec(user).shape) for one in others)
    return has_shape and spec(expanded.args[0]) is not None and spec(expanded.args[0]).rank > 0


def _split_into_slices(graph: Graph, node: Any) -> None:
    whole, parts = node.args[0], node.meta["val"]
    if node.meta.get("is_exact") or not spec(whole):
        return
    axis = arguments(node)["dim"] % spec(whole).rank
    if all(type(part.shape[axis]) is int for part in parts):
        ends = [0, *accumulate(part.shape[axis] for part in parts)]
        for user in list(node.users):
            i = user.args[1]
            graph.replace(user, aten.slice.Tensor, whole, axis, ends[i], ends[i + 1])


def _flatten_cat(node: Any) -> None:
    """Take in the parts of an inner `cat`, and join slices that together are their whole."""
    axis = arguments(node)["dim"] % spec(node).rank
    parts: list[Any] = []
    for part in node.args[0]:
        is_inner = is_call(part, aten.cat) and len(part.users) == 1 and spec(part)
        is_inner = is_inner and spec(part)[1:] == spec(node)[1:] and part.args[1:] == (axis,)
        for one in part.args[0] if is_inner else [part]:
            parts.append(one)
            if (count := _slices_of_a_whole(parts, axis)) is not None:
                parts[-count:] = [one.args[0]]
    node.args, node.kwargs = (parts, axis), {}


def _slices_of_a_whole(parts: list[Any], axis: int) -> int | None:
    """How many of the last parts are, in order, all the slices of one tensor."""
    if not is_call(parts[-1], aten.slice) or not spec(whole := parts[-1].args[0]):
        return None
    end: Any = spec(whole).shape[axis] if spec(whole).rank > axis else None
    for count, part in enumerate(reversed(parts) if type(end) is int else (), 1):
        if not is_call(part, aten.slice) or part.args[0] is not whole:
            break
        given = arguments(part)
        bounds = given["start"], given["end"], given["step"]
        if given["dim"] != axis or any(isinstance(one, fx.Node) for one in bounds):
            break
        taken = range(spec(whole).shape[axis])[slice(*bounds)]
        if (taken.stop, taken.step) != (end, 1) or taken.start > end:
            break
        if (end := taken.start) == 0:
            return count
    return None


def _recognize_upsampling(graph: Graph, node: Any) -> None:
    input, _, scales, mode, *_ = node.args
    if mode in ("nearest", "nearest-exact") and is_image(node) and is_image(input):
        before, after = spec(input).shape[2:], spec(node).shape[2:]
        factors = [hint(b) // max(1, hint(a)) for a, b in zip(before, after, strict=True)]
        is_whole = same([a * f for a, f in zip(before, factors, strict=True)], after)
        is_whole = is_whole and (scales is None or list(map(number, scales)) == factors)
        if is_whole and 1 <= min(factors) <= max(factors) <= _LARGEST_FACTOR:
            graph.replace(node, markers.upsample, input, tuple(factors))
            return
    node.target = markers.interpolate
