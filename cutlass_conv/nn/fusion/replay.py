"""Running a function from CUDA graphs, one for each input signature and stream."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from cutlass_conv.compat import old_names
from cutlass_conv.nn.fusion.freezing import Frozen
from cutlass_conv.ops.context import state
from cutlass_conv.ops.graph_capture import capture_graph
from cutlass_conv.ops.operator import uses_tf32

_LITERALS = (
    bool,
    int,
    float,
    str,
    type(None),
    type(...),
    torch.dtype,
    torch.memory_format,
    torch.device,
)
_MAX_GRAPHS = 8  # each holds the memory of a whole call; the one unused for longest goes first


def signature_of(args: tuple, kwargs: dict) -> tuple[tuple | None, list[Tensor]]:
    """The call's structure, ranks and literals (None if it holds other objects), and tensors."""
    leaves, structure = pytree.tree_flatten((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if not all(isinstance(leaf, Tensor) or type(leaf) in _LITERALS for leaf in leaves):
        return None, tensors
    kinds = (leaf.dim() if isinstance(leaf, Tensor) else (type(leaf), str(leaf)) for leaf in leaves)
    return (structure, *kinds), tensors


def stream_for(tensors: Sequence[Tensor]) -> torch.cuda.Stream | None:
    """The current stream, or None if the tensors are not on one GPU or it is capturing."""
    devices = {tensor.device for tensor in tensors}
    if len(devices) != 1 or not tensors[0].is_cuda or torch.cuda.is_current_stream_capturing():
        return None
    return torch.cuda.current_stream(tensors[0].device)


def capture(run: Callable[[], Any], stream: torch.cuda.Stream) -> tuple[Callable[[], None], Any]:
    """Capture `run`. Returns the replay function, and the result that each replay overwrites."""
    side = torch.cuda.Stream(stream.device)
    with torch.cuda.device(stream.device):
        side.wait_stream(stream)
        graph, result = capture_graph(run, side)
        stream.wait_stream(side)
    return graph.replay, result


class _Graph(NamedTuple):
    replay: Callable[[], None]
    inputs: list[Tensor]
    written: list[int]  # the inputs that the function changes in place
    result: Any


class CudaGraphCache:
    """An LRU cache of graphs. Results are copied out, since the next replay overwrites them."""

    def __init__(self) -> None:
        self._graphs: dict[tuple, _Graph] = {}
        self._lock = threading.Lock()

    def __call__(self, function: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
        signature, tensors = signature_of(args, kwargs)
        stream = None if signature is None or _is_intercepted() else stream_for(tensors)
        if stream is None or len({t.untyped_storage().data_ptr() for t in tensors}) < len(tensors):
            return function(*args, **kwargs)
        cast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
        key = (
            signature,
            stream,
            cast,
            uses_tf32(),
            Frozen.generation,
            *((t.shape, t.stride(), t.dtype) for t in tensors),
        )
        with self._lock:
            graph = self._graphs.pop(key, None) or _record(function, (args, kwargs), stream)
            self._graphs[key] = graph
            if len(self._graphs) > _MAX_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            for static, given in zip(graph.inputs, tensors, strict=True):
                static.copy_(given)
            graph.replay()
            for index in graph.written:
                tensors[index].copy_(graph.inputs[index])
            return pytree.tree_map_only(Tensor, Tensor.clone, graph.result)


def _is_intercepted() -> bool:
    """Whether a tool or the compiler needs to see the calls, which a replay would skip."""
    if torch.compiler.is_compiling():
        return True
    return (
        bool(state.traces) or state.options is not None or torch._C._len_torch_dispatch_stack() > 0
    )


def _record(function: Callable[..., Any], call: tuple, stream: torch.cuda.Stream) -> _Graph:
    # Inference tensors could not be refilled by a later call from outside inference mode, and
    # weights in autocast's cache would be freed under the graph.
    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.inference_mode(False), torch.no_grad():
            args, kwargs = pytree.tree_map_only(Tensor, Tensor.clone, call)
            inputs = signature_of(args, kwargs)[1]
            versions = [tensor._version for tensor in inputs]
            replay, result = capture(lambda: function(*args, **kwargs), stream)
    finally:
        torch.set_autocast_cache_enabled(cached)
    written = [i for i, tensor in enumerate(inputs) if tensor._version != versions[i]]
    return _Graph(replay, inputs, written, result)


__getattr__ = old_names(__name__)
