"""Letting a tool see the steps of a module that is compiled with our backend."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.modules.batchnorm import SyncBatchNorm

from cutlass_conv.nn.fusion.compiling import backend, compile_graph
from cutlass_conv.nn.fusion.engine.graph import Graph
from cutlass_conv.nn.fusion.report import FusionReport, Obstacle
from cutlass_conv.nn.fusion.reporting import Reporter
from cutlass_conv.nn.fusion.running import NamingLayers, Observer, compiled_apart, running_module
from cutlass_conv.nn.model_call import Keywords, ModelCall, tensors_in
from cutlass_conv.nn.preserving import preserving_gradients, preserving_state
from cutlass_conv.ops.context import on_pytorch


def backend_report(model: nn.Module, *inputs: Any, kwargs: Keywords = None) -> FusionReport:
    """What `torch.compile(model, backend="cutlass_conv")` fuses in this call, and what it leaves.

    With gradients on, that includes the backward pass. The call runs once, on PyTorch, and changes
    nothing. If the model has a `SyncBatchNorm`, every rank must ask.

    >>> model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
    >>> backend_report(model, torch.randn(2, 8, 9, 9)).count("moments")
    1
    """
    call = ModelCall.checked("backend_report", _original(model), inputs, kwargs, None)
    root = _original(call.model)
    reporter = Reporter(root, {})
    with preserving_state(call) as call, on_pytorch():
        with reporter:
            results = _Watcher(root, reporter)(*call.args, **call.kwargs)
        outputs = [one for one in tensors_in(results) if one.requires_grad]
        gradients = list(map(Tensor.detach, outputs))
        leaves = [one for one in call.tensors if one.requires_grad]
        with (
            preserving_gradients(outputs),
            torch.autograd.set_multithreading_enabled(False),
            reporter,
        ):
            if outputs and leaves:
                torch.autograd.grad(outputs, leaves, gradients, allow_unused=True)
    shared = [name for name, one in root.named_modules() if isinstance(one, SyncBatchNorm)]
    return reporter.report((), dict.fromkeys(shared if _has_ranks() else (), Obstacle.SYNCHRONIZED))


def _has_ranks() -> bool:
    distributed = torch.distributed
    return (
        distributed.is_available()
        and distributed.is_initialized()
        and distributed.get_world_size() > 1
    )


def _original(model: nn.Module) -> nn.Module:
    return getattr(model, "_orig_mod", model)


def has_our_backend(module: nn.Module) -> bool:
    """Whether it is what `torch.compile` returns for that."""
    link = getattr(vars(module).get("dynamo_ctx"), "callback", None)
    while link is not None and getattr(link, "compiler_fn", None) is not backend:
        link = getattr(link, "_torchdynamo_orig_backend", None)
    return link is not None


@contextmanager
def watching(model: nn.Module) -> Iterator[None]:
    """Each such module in `model` runs its steps one by one, and they say their layers."""
    with ExitStack() as stack:
        for module in filter(has_our_backend, model.modules()):
            stack.callback(vars(module).update, forward=module.forward)
            vars(module)["forward"] = _Watcher(_original(module), None, "_orig_mod")
        yield


class _Watcher:
    """Captures `root` apart from its user's captures, which a tool's stand-ins must not join."""

    def __init__(self, root: nn.Module, observer: Observer | None, prefix: str = "") -> None:
        self._root, self._observer, self._prefix = root, observer, prefix
        self._compiled = compiled_apart(type(root).__call__, self._backend)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.compiler.set_stance("default"):
            return self._compiled(self._root, args, kwargs)

    def _backend(self, module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        names: list[str] = []  # of the module whose code it is, which only the forward pass shows

        def run(graph: fx.GraphModule, rewritten: Graph | None, *given: Any) -> Any:
            if torch._C._current_autograd_node() is None or not names:
                names[:] = [".".join(filter(None, (self._prefix, running_module(self._root))))]
            naming = NamingLayers(graph, names[0], self._observer) if rewritten else None
            steps = partial(naming.run if naming else graph.forward, *given)
            if self._observer:
                return self._observer.on_graph(self._root, rewritten, given, steps)
            return steps()

        return compile_graph(module, inputs, lambda *graphs: partial(run, *graphs[:2]))
