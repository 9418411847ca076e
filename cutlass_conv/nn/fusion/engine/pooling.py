"""Max-pooling with no indices: none at all for inference, and the winning taps for training."""

from __future__ import annotations

import math
import operator
from typing import Any

from cutlass_conv.nn.fusion.engine import markers
from cutlass_conv.nn.fusion.engine.graph import (
    Graph,
    arguments,
    aten,
    is_call,
    is_image,
    results_of,
    spec,
)
from cutlass_conv.nn.fusion.engine.neighbours import next_to_convolutions
from cutlass_conv.ops.steps.pooling import MOST_TAPS

_BACKWARD = aten.max_pool2d_with_indices_backward, aten.max_pool3d_with_indices_backward


def drop_indices(graph: Graph) -> None:
    near = next_to_convolutions(graph)
    for node in graph.nodes(aten.max_pool2d_with_indices, aten.max_pool3d_with_indices):
        results, given = results_of(node), arguments(node)
        axes, taps = 2 if is_call(node, aten.max_pool2d_with_indices) else 3, given["kernel_size"]
        window: Any = taps, given["stride"] or taps, given["padding"], given["dilation"]
        window = tuple(tuple(one) * (axes // len(one)) for one in window)
        is_static = all(type(n) is int for one in window for n in one)
        result: Any = results.get(0)
        if not (is_static and is_image(result) and spec(result).rank == axes + 2):
            continue
        if 1 not in results:
            graph.replace(result, markers.max_pool, given["self"], *window, given["ceil_mode"])
            continue
        is_saved_only = all(is_call(user, *_BACKWARD) for user in results[1].users)
        if is_saved_only and {result, given["self"]} <= near and math.prod(window[0]) <= MOST_TAPS:
            _keep_winners(graph, node, results, window)
    graph.prune()


def _keep_winners(graph: Graph, node: Any, results: dict[int, Any], window: tuple) -> None:
    input, own = node.args[0], spec(results[0])
    both = graph.add(node, markers.argmax_pool, input, graph.size(own.shape[2:]), *window)
    largest, winners = (graph.add(node, operator.getitem, both, i, gives=own) for i in range(2))
    graph.forward(results[0], largest)
    for user in list(results[1].users):
        sides = graph.size(spec(input).shape[2:])
        graph.replace(user, markers.unpool, user.args[0], winners, sides, *window)
