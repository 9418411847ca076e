"""Keeping activations channels-last under plain `torch.compile`.

Inductor does that for `aten.convolution` alone. This pass joins those that it runs on a graph with
both passes. It gives our convolutions channels-last results, and follows the new strides through
the graph. They go back to the traced ones in each result, and before any operator that Inductor
does not generate itself. Inductor fuses the copies that say so into the kernels beside them.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves

from cutlass_conv.ops.channels_last import (
    BACKWARD_CHANNELS_LAST,
    FORWARD_CHANNELS_LAST,
    axis_order,
    channels_last_order,
)
from cutlass_conv.ops.convolution import BACKWARD, FORWARD

aten = torch.ops.aten
# With how many of their first arguments are images or filters.
_OURS = {FORWARD: (FORWARD_CHANNELS_LAST.op, 2), BACKWARD: (BACKWARD_CHANNELS_LAST.op, 3)}
# By a part of their names, the operators that Inductor generates and whose results show strides.
_SHOW_STRIDES = "strid", "storage", "view.dtype", "view_as", "set_", "resize"
_ORIGIN = "partitioner_tag", "recompute", "ac_graph_id", "stack_trace", "nn_module_stack"


def join_inductor() -> None:
    """Add the pass, once Inductor has been imported by whoever uses it."""
    passes = getattr(
        sys.modules.get("torch._inductor.fx_passes.joint_graph"), "pass_patterns", None
    )
    if passes is not None and ChannelsLast not in passes:
        passes.append(ChannelsLast)


class ChannelsLast:
    @classmethod
    def apply(cls, graph: fx.Graph) -> int:
        """Returns the number of convolutions, as Inductor's own passes count their matches."""
        ours = [node for node in graph.nodes if node.op == "call_function" and node.target in _OURS]
        if ours:
            with torch._guards.detect_fake_mode([ours[0].meta["val"]]), enable_python_dispatcher():  # type: ignore[union-attr]
                cls(graph).run()
        return len(ours)

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._traced: dict[fx.Node, Any] = {}  # the old value of each node whose strides differ
        self._restored: dict[fx.Node, fx.Node] = {}
        self._channels_last: dict[fx.Node, fx.Node] = {}

    def run(self) -> None:
        for node in list(self._graph.nodes):
            moved = [one for one in node.all_input_nodes if one in self._traced]
            if node.op == "call_function" and node.target in _OURS:
                self._convolve(node)
            elif moved and _takes_any_strides(node) and self._follow(node):
                self._keep_channels_last(node, moved)
            else:
                for one in moved:
                    node.replace_input_with(one, self._restore(one))

    def _convolve(self, node: Any) -> None:
        node.target, count = _OURS[node.target]
        for i, operand in enumerate(node.args[:count]):
            # An input is left to our kernels, which can often read it as it is.
            if operand.op == "call_function" and not _is_channels_last(operand.meta["val"]):
                node.update_arg(i, self._as_channels_last(operand))
        node.meta["eager_input_vals"] = _values_for(node)  # Inductor gives it exactly these strides
        self._evaluate(node)

    def _evaluate(self, node: Any) -> None:
        args, kwargs = _values_for(node)
        old, node.meta["val"] = node.meta.get("val"), node.target(*args, **kwargs)
        if old is not None and not all(
            map(_has_strides_of, *map(tree_leaves, (node.meta["val"], old)))
        ):
            self._traced[node] = old

    def _follow(self, node: fx.Node) -> bool:
        try:
            self._evaluate(node)
        except (RuntimeError, ValueError):  # a view that the new strides do not allow
            return False
        return True

    def _keep_channels_last(self, node: Any, moved: Sequence[fx.Node]) -> None:
        """A pointwise result follows its first operand, which may be a gradient from outside."""
        value = node.meta["val"]
        if torch.Tag.pointwise not in getattr(node.target, "tags", ()) or not isinstance(
            value, Tensor
        ):
            return
        alike = (one.meta["val"] for one in moved if _same(one.meta["val"].shape, value.shape))
        if any(map(_is_channels_last, alike)) and not _is_channels_last(value):
            users, new = list(node.users), self._as_channels_last(node)
            self._traced[new] = self._traced.get(node, value)
            for user in users:
                user.replace_input_with(node, new)

    def _as_channels_last(self, node: fx.Node) -> fx.Node:
        if node not in self._channels_last:
            order = channels_last_order(node.meta["val"].dim())
            self._channels_last[node] = self._reordered(node, order)
        return self._channels_last[node]

    def _restore(self, node: Any) -> fx.Node:
        """The value with its traced strides. A view is made again, of its restored base."""
        if node not in self._traced:
            return node
        if node not in self._restored:
            whole = node.args[0] if node.target is operator.getitem else node
            if getattr(whole.target, "is_view", False) and whole.args[0] in self._traced:
                base = self._restore(node.args[0])
                after = max(node, base)
                self._restored[node] = self._add(
                    after, node.target, base, *node.args[1:], **node.kwargs
                )
            else:
                self._restored[node] = self._reordered(node, axis_order(self._traced[node]))
        return self._restored[node]

    def _reordered(self, node: fx.Node, order: Sequence[int]) -> fx.Node:
        turned = self._add(node, aten.permute.default, node, list(order))
        copy = self._add(turned, aten.clone.default, turned, memory_format=torch.contiguous_format)
        back = [order.index(axis) for axis in range(len(order))]
        return self._add(copy, aten.permute.default, copy, back)

    def _add(self, after: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        with self._graph.inserting_after(after):
            node = self._graph.call_function(target, args, kwargs)
        node.meta |= {key: after.meta[key] for key in _ORIGIN if key in after.meta}
        self._evaluate(node)
        return node


def _values_for(node: fx.Node) -> Any:
    return fx.node.map_arg((node.args, dict(node.kwargs)), lambda one: one.meta["val"])


def _takes_any_strides(node: fx.Node) -> bool:
    from torch._inductor.lowering import fallbacks, lowerings

    if node.target is operator.getitem:
        return True
    if not isinstance(node.target, torch._ops.OpOverload) or "unbacked_bindings" in node.meta:
        return False
    name = str(node.target)
    if node.target.namespace not in ("aten", "prims") or any(
        part in name for part in _SHOW_STRIDES
    ):
        return False
    return "pool" in name or (node.target in lowerings and node.target not in fallbacks)


def _same(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(statically_known_true, map(operator.eq, a, b)))


def _has_strides_of(new: Any, old: Any) -> bool:
    if not isinstance(new, Tensor):
        return True
    axes = zip(new.shape, new.stride(), old.stride(), strict=True)
    return all(statically_known_true(n == 1) or statically_known_true(a == b) for n, a, b in axes)


def _is_channels_last(value: Tensor) -> bool:
    """Whether its channels are adjacent, which is all that the kernels need."""
    return value.dim() > 2 and any(
        statically_known_true(n == 1) for n in (value.shape[1], value.stride(1))
    )
