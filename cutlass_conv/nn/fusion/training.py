"""One captured graph of the compile backend: its forward pass, and any backward pass."""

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

# Gets a graph, the engine's view of it if it has one, and its fake inputs. Returns what to call.
Finisher = Callable[[fx.GraphModule, Graph | None, list[Any]], Callable[..., Any]]


class Step:
    def __init__(self, finish: Finisher, is_handed_on: bool) -> None:
        self._finisher, self._is_handed_on = finish, is_handed_on
        self._writes_slices = not is_handed_on  # Inductor can misplace a write to a view
        self._passes: list[Graph] = []
        self._saved: dict[str, Any] = {}  # the fake value of each, with its real strides
        self._effects: Effects | None = None

    def infer(self, aten: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        weights = _metadata().static_input_indices if _metadata() else ()
        return self._finish(engine.rewrite(aten, weights, False, self._writes_slices), inputs)

    def train(self, module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        from torch._functorch import config
        from torch._functorch.aot_autograd import make_boxed_func

        unfused = with_our_convolutions(fx.GraphModule(module, copy.deepcopy(module.graph)))
        # Donated buffers would forbid `retain_graph`, and `backward` is called outside autocast.
        with config.patch(donated_buffer=False, backward_pass_autocast="off"):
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

        partition = partial(default_partition, _joint_inputs=inputs, **options)
        weights, results = options["static_lifetime_input_indices"], options["num_fwd_outputs"]
        self._joint = joint
        self._passes = engine.rewrite_step(
            joint, weights or (), results, partition, self._writes_slices
        )
        return tuple(graph.module for graph in self._passes)

    def _forward(self, aten: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        if not self._passes:  # no result needs a gradient after all
            return self.infer(aten, inputs)
        _metadata().bw_donated_idxs = []  # left at None, it still forbids `retain_graph`
        written = [i for i, one in enumerate(_metadata().input_info) if one.mutates_data]
        self._effects = Effects.of(self._joint, written)
        if self._is_handed_on:
            mode: Any = torch._guards.detect_fake_mode(inputs)
            with mode, torch.no_grad():
                values = fx.GraphModule(aten, self._passes[0].fx)(*inputs)
            results: Any = aten.graph.output_node().args[0]
            self._saved = {getattr(a, "name", ""): b for a, b in zip(results, values, strict=True)}
        return self._finish(self._passes[0], inputs)

    def _backward(self, _: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        saved = (self._saved.get(node.name) for node in self._passes[1].inputs)
        given = [
            a.detach() if isinstance(a, Tensor) else b for a, b in zip(saved, inputs, strict=True)
        ]
        return self._finish(self._passes[1], given)

    def _finish(self, graph: Graph, inputs: list[Any]) -> Callable[..., Any]:
        return self._finisher(fx.GraphModule(graph.module, graph.fx), graph, inputs)


def _metadata() -> Any:
    """Of the graph that AOTAutograd is compiling."""
    return torch._guards.TracingContext.get().fw_metadata
