"""What is done to a training step while its two passes are still one graph. That decides what the
forward pass saves, and lets saved values keep the memory format that they were made in."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from cutlass_conv.nn.fusion import steps
from cutlass_conv.nn.fusion.engine import (
    convolutions,
    formats,
    markers,
    pooling,
    simplifying,
    trained_norms,
)
from cutlass_conv.nn.fusion.engine.graph import Graph, aten, is_call, is_image, spec
from cutlass_conv.nn.fusion.engine.neighbours import next_to_convolutions
from cutlass_conv.ops.channels_last import axis_order, channels_last_order


def prepare(graph: Graph, forward_results: int) -> None:
    """The graph's results are so many of the forward pass, and then a gradient for each input."""
    convolutions.unify(graph)
    formats.protect(graph)
    convolutions.split_backward(graph)
    _give_gradients_their_weights_strides(graph, forward_results)
    simplifying.simplify(graph, saves=True)
    pooling.drop_indices(graph)
    trained_norms.decompose(graph)
    _cast_weights_to_channels_last(graph)
    _copy_given_gradients_once(graph)

    for node, axis in formats.fastest_axes(graph).items():
        node.meta["fastest_axis"] = axis
    for node in next_to_convolutions(graph):
        node.meta["was_near"] = True
    for node in graph.nodes(steps.restride):
        # The caller may write to a result, so no saved value may be a slice of it.
        node.args[0].meta["is_returned"] = True
    _give_values(graph)


def _give_gradients_their_weights_strides(graph: Graph, forward_results: int) -> None:
    """Autograd would otherwise copy them."""
    results: Any = graph.fx.output_node().args[0]
    weights = graph.constants()
    for input, gradient in zip(graph.inputs, results[forward_results:], strict=False):
        is_own = is_call(gradient, steps.restride) and len(gradient.users) == 1
        if is_own and input in weights and spec(input) == spec(gradient):
            gradient.update_arg(1, axis_order(input.meta["val"]))


def _cast_weights_to_channels_last(graph: Graph) -> None:
    """The cast of autocast is a copy anyway, and no launch then needs one of its own."""
    for cast in graph.nodes(aten._to_copy):
        if is_image(cast) and all(_is_weight_of(cast, user) for user in cast.users):
            formats.set_format(cast, channels_last_order(spec(cast).rank))


def _is_weight_of(value: fx.Node, user: fx.Node) -> bool:
    if is_call(user, markers.convolution, markers.convolution_backward):
        return user.args[1 + is_call(user, markers.convolution_backward)] is value
    return False


def _copy_given_gradients_once(graph: Graph) -> None:
    """Each launch that reads one would otherwise make its own channels-last copy."""
    near, axes = next_to_convolutions(graph), formats.fastest_axes(graph)
    for node in graph.inputs:
        users = [user for user in node.users if formats.takes_any_strides(user)]
        if "tangent" in node.name and node in near and axes[node] != 1 and len(users) > 1:
            order = channels_last_order(spec(node).rank)
            copy = graph.add(min(users), steps.restride, node, order, False, gives=spec(node))
            copy.meta["is_channels_last"] = True
            for user in users:
                user.replace_input_with(node, copy)


def _give_values(graph: Graph) -> None:
    """AOTAutograd's partitioner wants a fake tensor on each node that gives a tensor."""
    with torch._guards.detect_fake_mode([node.meta.get("val") for node in graph.inputs]):  # type: ignore[union-attr]
        for node in graph.nodes():
            if own := "val" not in node.meta and spec(node):
                node.meta["val"] = torch.empty(own.shape, dtype=own.dtype, device=own.device)
