"""The `torch.compile` backend, which fuses what `fuse` does, with weights that stay live."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import fx

from cutlass_conv.nn.fusion.capturing import (
    is_for_the_engine,
    needs_gradients,
    through_aten,
    with_our_convolutions,
)
from cutlass_conv.nn.fusion.engine import rewrite
from cutlass_conv.nn.fusion.engine.graph import Graph
from cutlass_conv.nn.fusion.training import TrainingStep, weight_places

NAME = "cutlass_conv"


def backend(
    module: fx.GraphModule, example_inputs: list[Any], *, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """For `torch.compile(model, backend="cutlass_conv")`.

    Weights are read, and batch norm is folded, on every call, so the model may be trained or
    loaded anew. `options={"then": "inductor"}` hands the rewritten graph on to another backend.
    """
    from torch._dynamo import lookup_backend

    options = options or {}
    if unknown := sorted(options.keys() - {"then"}):
        raise ValueError(f"the {NAME} backend has one option, 'then', but got {unknown}")
    then = lookup_backend(options["then"]) if "then" in options else None

    def finish(graph: Graph, inputs: list[Any]) -> Callable[..., Any]:
        rewritten = fx.GraphModule(graph.module, graph.fx)
        return then(rewritten, inputs) if then else rewritten.forward

    def fused(aten: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        # Inductor can misplace an operator's write to a view.
        return finish(rewrite(aten, weight_places(), packs=False, writes_slices=not then), inputs)

    if not is_for_the_engine(module):
        module = with_our_convolutions(module)
        return then(module, example_inputs) if then else module.forward
    if needs_gradients(module):
        return TrainingStep(finish, is_handed_on=bool(then)).compile(module, example_inputs)
    return through_aten(module, example_inputs, fused)


def register() -> None:
    """Register the backend, unless the installed package's entry point already has."""
    from torch._dynamo.backends import registry

    if NAME not in registry.list_backends(exclude_tags=()):
        registry.register_backend(backend, name=NAME)
