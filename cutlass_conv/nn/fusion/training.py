"""A captured graph that needs gradients, as a fused forward pass and a fused backward pass."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from cutlass_conv.nn.fusion import engine
from cutlass_conv.nn.fusion.capturing import through_aten, with_our_convolutions
from cutlass_conv.nn.fusion.engine.graph import Graph
from cutlass_conv.nn.fusion.second_order import Effects, differentiable_twice

# Gets a rewritten graph and its fake inputs, and returns what to call with the real ones.
Finisher = Callable[[Graph, list[Any]], Callable[..., Any]]


def weight_places() -> list[int]:
    """Among the inputs of the graph that AOTAutograd is compiling."""
    metadata = torch._guards.TracingContext.get().fw_metadata
    return metadata.static_input_indices if metadata else []


class TrainingStep:
    """If `is_handed_on`, another compiler gets the rewritten graphs."""

    def __init__(self, finish: Finisher, is_handed_on: bool) -> None:
        self._finish, self._is_handed_on = finish, is_handed_on
        self._graphs: list[Graph] = []  # of the forward pass, and of the backward pass
        self._saved: dict[str, Any] = {}  # the fake value of each, with its real strides
        self._effects: Effects | None = None

    def compile(self, module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        from torch._functorch import config
        from torch._functorch.aot_autograd import make_boxed_func

        unfused = with_our_convolutions(fx.GraphModule(module, copy.deepcopy(module.graph)))
        with config.patch(donated_buffer=False):  # which would forbid `retain_graph`
            compiled = through_aten(
                module,
                inputs,
                self._forward,
                bw_compiler=lambda *given: make_boxed_func(self._backward(*given)),
                partition_fn=self._partition,
                keep_inference_input_mutations=True,
            )
        return differentiable_twice(compiled, unfused, self._effects) if self._effects else compiled

    def _partition(self, joint: fx.GraphModule, inputs: Any, **options: Any) -> tuple:
        from torch._functorch.partitioners import default_partition

        self._joint = joint
        partition = partial(default_partition, _joint_inputs=inputs, **options)
        weights, results = (
            options["static_lifetime_input_indices"] or (),
            options["num_fwd_outputs"],
        )
        # Inductor can misplace an operator's write to a view.
        self._graphs = engine.rewrite_step(
            joint, weights, results, partition, not self._is_handed_on
        )
        return tuple(graph.module for graph in self._graphs)

    def _forward(self, aten: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        if not self._graphs:  # no result needs a gradient after all
            graph = engine.rewrite(aten, weight_places(), False, not self._is_handed_on)
            return self._finish(graph, inputs)
        graph, described = (
            self._graphs[0],
            torch._guards.TracingContext.get().fw_metadata.input_info,
        )  # type: ignore[union-attr]
        self._effects = Effects.of(
            self._joint, [i for i, one in enumerate(described) if one.mutates_data]
        )
        if self._is_handed_on:
            with torch._guards.detect_fake_mode(inputs), torch.no_grad():  # type: ignore[union-attr]
                values = fx.GraphModule(aten, graph.fx)(*inputs)
            names = (getattr(node, "name", "") for node in aten.graph.output_node().args[0])  # type: ignore[union-attr]
            self._saved = dict(zip(names, values, strict=True))
        return self._finish(graph, inputs)

    def _backward(self, aten: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        graph = self._graphs[1]
        saved = (self._saved.get(node.name) for node in graph.inputs)
        pairs = zip(saved, inputs, strict=True)
        return self._finish(graph, [a.detach() if isinstance(a, Tensor) else b for a, b in pairs])
