"""Cutting a training graph after each result that other results are computed from.

A compiled graph is one node to autograd. Such a result, like the features that a hook keeps for
Grad-CAM, would otherwise not see the gradient that reaches it through the others.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.passes.split_module import split_module


def inner_results(module: fx.GraphModule) -> set[fx.Node]:
    """None at a graph break, whose results are just the variables that the code goes on to use."""
    if getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", True):
        return set()
    results = set(filter(_has_gradient, module.graph.output_node().all_input_nodes))
    before = set[fx.Node]()
    for node in reversed(module.graph.nodes):
        if node in results or node in before:
            before.update(node.all_input_nodes)
    return {node for node in results & before if node.op != "placeholder"}


def _has_gradient(node: fx.Node) -> bool:
    return isinstance(value := node.meta.get("example_value"), Tensor) and value.requires_grad


def in_pieces(
    module: fx.GraphModule, inputs: list[Any], ends: set[fx.Node], compiler: Callable[..., Any]
) -> fx.GraphModule:
    """Each piece is compiled as Dynamo compiles those that it cuts for DDP."""
    from torch._dynamo.backends import distributed

    nodes = list(module.graph.nodes)
    places = dict(zip(nodes, accumulate(node.prev in ends for node in nodes), strict=True))
    whole = split_module(module, module, lambda node: int(places[node]), keep_original_order=True)
    distributed.propagate_dynamo_source(module, whole)
    distributed.propagate_metadata(module, whole)
    mode: Any = torch._guards.detect_fake_mode(inputs)
    with torch._dynamo.utils._disable_saved_tensors_hooks_during_tracing():
        distributed.SubmodCompiler(whole, compiler, mode).run(*inputs)
    whole.recompile()
    return whole
