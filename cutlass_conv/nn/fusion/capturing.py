"""From the graph that Dynamo captures to a functional ATen graph, by AOTAutograd."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from cutlass_conv.nn.fusion.engine.graph import hint
from cutlass_conv.nn.fusion.engine.interpolation import INTERPOLATE
from cutlass_conv.ops.interception import KERNELS

ENTRY = "fused_call"  # the start of the name of each function that `fuse` hands to Dynamo
_MODES = (
    "nearest",
    "nearest-exact",
    "linear",
    "bilinear",
    "trilinear",
    "bicubic",
)  # with derivatives
# Gets an ATen graph and its fake inputs, and returns what to call with the real ones.
Compiler = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]


def _graphs(module: fx.GraphModule) -> list[fx.GraphModule]:
    """It, and the bodies of checkpoints and the like inside it."""
    return [one for one in module.modules() if isinstance(one, fx.GraphModule)]


def _calls(module: fx.GraphModule) -> list[fx.Node]:
    nodes = (node for one in _graphs(module) for node in one.graph.nodes)
    return [node for node in nodes if node.op in ("call_function", "call_method")]


def is_for_the_engine(module: fx.GraphModule) -> bool:
    """Whether it convolves, and assigns to no `.data`."""
    names = [getattr(node.target, "__name__", str(node.target)) for node in _calls(module)]
    assigns = "set_" in names or "shallow_copy_data_" in names
    return not assigns and any("conv" in name for name in names)


def needs_gradients(module: fx.GraphModule) -> bool:
    values = tree_leaves([node.meta.get("example_value") for node in _calls(module)])
    return any(isinstance(one, Tensor) and one.grad_fn is not None for one in values)


def with_our_convolutions(module: fx.GraphModule) -> fx.GraphModule:
    for node in module.graph.nodes:
        if node.op == "call_function":
            node.target = KERNELS.get(node.target, node.target)
    module.recompile()
    return module


def through_aten(
    module: fx.GraphModule, inputs: list[Any], compiler: Compiler, **options: Any
) -> Callable[..., Any]:
    """`options` are those of `aot_autograd`."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func

    for one in _graphs(module):
        _respell(one)
    backend = aot_autograd(fw_compiler=lambda *given: make_boxed_func(compiler(*given)), **options)
    return backend(module, inputs)


def _respell(module: fx.GraphModule) -> None:
    for node in list(module.graph.nodes):
        if node.op == "call_function" and node.target in (F.interpolate, F.instance_norm):
            given = inspect.signature(node.target).bind(*node.args, **node.kwargs)
            given.apply_defaults()
            respell = _interpolate if node.target is F.interpolate else _instance_norm
            before = node.prev
            with module.graph.inserting_before(node):
                if (new := respell(module.graph, _example(node), **given.arguments)) is not None:
                    while (before := before.next) is not node:
                        before.meta = node.meta
                    node.replace_all_uses_with(new)
                    module.graph.erase_node(node)
    module.recompile()


def _example(value: Any) -> Any:
    return value.meta.get("example_value") if isinstance(value, fx.Node) else value


def _interpolate(
    graph: fx.Graph, result: Tensor, input: fx.Node, size: Any, scale_factor: Any, **rest: Any
) -> fx.Node | None:
    """As one operator, which AOTAutograd leaves whole."""
    size, factors = (
        one if one is None or isinstance(one, (tuple, list)) else [one] * (result.dim() - 2)
        for one in (size, scale_factor)
    )
    are_sizes = all(isinstance(_example(one), (int, torch.SymInt)) for one in size or ())
    if rest["mode"] not in _MODES and result.requires_grad:
        return None
    are_numbers = all(isinstance(one, (int, float)) for one in factors or ())
    if not (are_sizes and are_numbers and type(_example(input)).__name__ == "FakeTensor"):
        return None
    if size and rest["mode"].startswith("nearest"):
        for before, after in zip(_example(input).shape[2:], result.shape[2:], strict=True):
            if hint(before) and hint(after) % hint(before) == 0:
                bool(after == before * (hint(after) // hint(before)))  # which Dynamo then guards on
    cast = graph.call_method("to", (input, result.dtype))  # as autocast would
    return graph.call_function(
        INTERPOLATE, (cast, size, factors and list(map(float, factors)), *rest.values())
    )


def _instance_norm(
    graph: fx.Graph, result: Tensor, input: fx.Node, weight: Any, bias: Any, eps: Any, **rest: Any
) -> fx.Node | None:
    """As a group norm. AOTAutograd would make it a batch norm of another shape."""
    is_plain = rest["use_input_stats"] is True and rest["running_mean"] is None
    is_alike = all(one is None or _example(one).dtype is result.dtype for one in (weight, bias))
    if not (
        is_plain
        and type(result.shape[1]) is int
        and (is_alike or torch._C._is_any_autocast_enabled())
    ):
        return None
    normalized = graph.call_function(F.group_norm, (input, result.shape[1], weight, bias, eps))
    return graph.call_method("contiguous", (graph.call_method("to", (normalized, result.dtype)),))


def layer_of(stack: Any, module: str) -> str:
    """From a node's `nn_module_stack`: its innermost module, if `module`'s code was captured."""
    path = next(reversed(stack.values()))[0] if stack else ""
    words = re.findall(r"\w+", path)[2:]  # after L['self']
    return ".".join(
        one for one in (module, *words) if one not in ("", "_modules", "__dict__", "getattr")
    )


def module_frames() -> Iterator[tuple[nn.Module, FrameType]]:
    """The modules whose Python code this thread is in, from the innermost out to a fused call."""
    frame = inspect.currentframe()
    while frame is not None and not frame.f_code.co_name.startswith(ENTRY):
        if (
            "self" in frame.f_code.co_varnames + frame.f_code.co_cellvars
            and isinstance(module := frame.f_locals.get("self"), nn.Module)
            and not isinstance(module, fx.GraphModule)
        ):
            yield module, frame
        frame = frame.f_back
