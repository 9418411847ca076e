"""Which values are next to a convolution, and so worth a kernel of ours."""

from __future__ import annotations

import operator
from typing import Any

from torch import fx

from cutlass_conv.nn.fusion.engine import markers
from cutlass_conv.nn.fusion.engine.formats import fastest_axes, takes_any_strides
from cutlass_conv.nn.fusion.engine.graph import Graph, aten, is_call, is_image, is_view, spec


def next_to_convolutions(graph: Graph) -> set[fx.Node]:
    """The images that come channels-last from a convolution, or that go to one as they are.

    In one pass of a training step, that convolution may be in the other.
    """
    axes, constants = fastest_axes(graph), graph.constants()
    after, before = set[fx.Node](), set[fx.Node]()
    for node in graph.nodes():
        is_reached = _passes_on(node) and not after.isdisjoint(node.all_input_nodes)
        if is_reached or is_call(node, markers.convolution):
            after.add(node)
    for node in reversed(graph.fx.nodes):
        if is_call(node, markers.convolution, markers.convolution_backward):
            before.add(node.args[0])
        elif node in before and _passes_on(node) and not is_view(node):
            before.update(one for one in node.all_input_nodes if _has_channels_of(one, node))
    for node in after:
        node.meta["is_after"] = True
    near = before | {node for node in after if axes.get(node) == 1}
    near.update(node for node in graph.nodes() if "was_near" in node.meta)
    return {node for node in near - constants if is_image(node) and _has_elements(graph, node)}


def _passes_on(node: fx.Node) -> bool:
    return takes_any_strides(node) and not is_call(node, aten.mm, aten.addmm, aten.bmm)


def _has_channels_of(value: Any, user: Any) -> bool:
    if is_call(user, operator.getitem) or not spec(user):
        return True
    return is_image(value) and spec(value).rank == spec(user).rank


def _has_elements(graph: Graph, node: fx.Node) -> bool:
    return all(graph.knows(n) and (type(n) is not int or n > 0) for n in spec(node).shape)
