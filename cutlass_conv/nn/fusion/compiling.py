"""The `torch.compile` backend, which fuses what `fuse` does, with weights that stay live."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import fx

from cutlass_conv.nn.fusion.capturing import (
    is_for_the_engine,
    needs_gradients,
    through_aten,
    with_our_convolutions,
)
from cutlass_conv.nn.fusion.cutting import in_pieces, inner_results
from cutlass_conv.nn.fusion.engine.graph import Graph
from cutlass_conv.nn.fusion.training import Finisher, Step

NAME = "cutlass_conv"


def backend(
    module: fx.GraphModule, example_inputs: list[Any], *, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """For `torch.compile(model, backend="cutlass_conv")`.

    Weights are read, and batch norm is folded, on every call, so the model may be trained or
    loaded anew. `options={"then": "inductor"}` hands the rewritten graph on to another backend.
    With `"fuse_training": False`, a graph that needs gradients only gets our convolutions.
    """
    from torch._dynamo import lookup_backend

    options = options or {}
    if unknown := sorted(options.keys() - {"then", "fuse_training"}):
        raise ValueError(f"the {NAME} backend takes 'then' and 'fuse_training', not {unknown}")
    then = lookup_backend(options["then"]) if "then" in options else None

    def finish(graph: fx.GraphModule, _: Graph | None, inputs: list[Any]) -> Callable[..., Any]:
        return then(graph, inputs) if then else graph.forward

    if not options.get("fuse_training", True) and needs_gradients(module):
        return finish(with_our_convolutions(module), None, example_inputs)
    return compile_graph(module, example_inputs, finish, is_handed_on=bool(then))


def compile_graph(
    module: fx.GraphModule, inputs: list[Any], finish: Finisher, is_handed_on: bool = False
) -> Callable[..., Any]:
    """If `is_handed_on`, another compiler gets the rewritten graphs."""
    if not is_for_the_engine(module):
        return finish(with_our_convolutions(module), None, inputs)
    if ends := inner_results(module):
        return in_pieces(
            module, inputs, ends, partial(compile_graph, finish=finish, is_handed_on=is_handed_on)
        )
    step = Step(finish, is_handed_on)
    return (
        step.train(module, inputs)
        if needs_gradients(module)
        else through_aten(module, inputs, step.infer)
    )


def register() -> None:
    """Register the backend, unless the installed package's entry point already has."""
    from torch._dynamo.backends import registry

    if NAME not in registry.list_backends(exclude_tags=()):
        registry.register_backend(backend, name=NAME)
