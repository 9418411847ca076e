"""The `torch.compile` backend, which fuses what `fuse` does, with weights that stay live."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from cutlass_conv.nn.fusion.capturing import is_for_the_engine, through_aten, with_our_convolutions
from cutlass_conv.nn.fusion.engine import rewrite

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

    def finish(graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        return then(graph, inputs) if then else graph.forward

    def fused(aten: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        metadata = torch._guards.TracingContext.get().fw_metadata
        weights = metadata.static_input_indices if metadata else ()
        # Inductor can misplace an operator's write to a view.
        graph = rewrite(aten, weights, packs=False, writes_slices=not then)
        return finish(fx.GraphModule(aten, graph.fx), inputs)

    if is_for_the_engine(module):
        return through_aten(module, example_inputs, fused)
    return finish(with_our_convolutions(module), example_inputs)


def register() -> None:
    """Register the backend, unless the installed package's entry point already has."""
    from torch._dynamo.backends import registry

    if NAME not in registry.list_backends(exclude_tags=()):
        registry.register_backend(backend, name=NAME)
