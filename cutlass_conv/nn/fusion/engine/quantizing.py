"""int8 and fp8 layers, and keeping the activations between them as 8-bit codes.

Each layer's rounding of its input becomes a pointwise step of its own, which the launch before it
can then take over.
"""

from __future__ import annotations

from collections import defaultdict
from functools import reduce
from typing import Any

import torch
from torch import fx

from cutlass_conv.nn.fusion.engine import markers
from cutlass_conv.nn.fusion.engine.graph import (
    CodeSpec,
    Graph,
    Spec,
    aten,
    is_call,
    same,
    set_origin,
    spec,
)
from cutlass_conv.nn.fusion.engine.grouping import is_like_a_shortcut
from cutlass_conv.nn.fusion.engine.lowering import is_elementwise
from cutlass_conv.nn.fusion.engine.markers import Convolution
from cutlass_conv.nn.fusion.engine.neighbours import next_to_convolutions
from cutlass_conv.nn.fusion.engine.placing import RUN_BYTES
from cutlass_conv.quant.inference.encoding import STORED_AS, Encoding

_MOVES = markers.max_pool, markers.upsample, aten.cat  # rounding commutes with them


def keep_codes(graph: Graph) -> None:
    layers = [node for node in graph.nodes(markers.convolution) if is_quantized(node)]
    if not layers:
        return
    near, writable = next_to_convolutions(graph), _from_quantized(graph)
    readers = defaultdict(list)
    for node in layers:
        call = Convolution(*node.args)  # a scale's value is known only where it has a range
        grid = call.ranged_at or (call.input_scale, call.input_offset)
        readers[call.input, _encoding(node), grid].append(node)
    made = []
    for (value, encoding, _), nodes in readers.items():
        is_launched = is_call(value, markers.convolution, *_MOVES, *markers.NORMS)
        if value in near and "is_after" in value.meta and (is_launched or is_elementwise(value)):
            made.append(_share_codes(graph, value, encoding, nodes, writable))
    for codes in made:
        _quantize_before_moving(graph, codes, writable)
    for add in graph.nodes(aten.add.Tensor):
        _quantize_shortcut(graph, add)
    graph.prune()


def is_quantized(node: Any) -> bool:
    return is_call(node, markers.convolution) and Convolution(*node.args).is_quantized


def _is_ranged(layer: Any) -> bool:
    """Whether its codes are known to span its input, so that they can serve other readers too."""
    return Convolution(*layer.args).sum_range is not None


def _encoding(layer: Any) -> Encoding:
    return STORED_AS[spec(Convolution(*layer.args).weight).dtype]


def _from_quantized(graph: Graph) -> set[fx.Node]:
    """The values that 8-bit layers' epilogues may compute, and those moved from such values."""
    found = set[fx.Node]()
    for node in graph.nodes():
        inputs = node.all_input_nodes
        is_moved = is_call(node, *_MOVES) and found.issuperset(filter(spec, inputs))
        is_computed = is_elementwise(node) and not found.isdisjoint(inputs)
        if is_quantized(node) or is_moved or is_computed:
            found.add(node)
    return found


def _share_codes(
    graph: Graph, value: Any, encoding: Encoding, layers: list[Any], writable: set[fx.Node]
) -> fx.Node:
    """One tensor of codes for the layers that read `value`, and for its skip connections."""
    at, scales = value.next, [Convolution(*node.args).input_scale for node in layers]
    scale = reduce(lambda a, b: graph.add(at, aten.maximum.default, a, b, gives=spec(a)), scales)
    offset = Convolution(*layers[0].args).input_offset
    codes = _quantized(graph, value, scale, encoding.dtype, at, offset)
    for node in layers:
        node.args = tuple(Convolution(*node.args)._replace(input=codes, input_scale=scale))
    others = [user for user in value.users if user is not codes]
    if _is_ranged(layers[0]) and all(_is_skip_connection(user, value, writable) for user in others):
        for add in others:
            _add_from_codes(graph, add, value, codes, scale, offset)
    return codes


def _move_before(node: Any, at: fx.Node) -> None:
    """For a value that follows from the graph's inputs alone, as a scale does."""
    if node > at:
        for one in node.all_input_nodes:
            _move_before(one, at)
        at.prepend(node)


def _is_skip_connection(user: Any, value: fx.Node, writable: set[fx.Node]) -> bool:
    others = [one for one in user.all_input_nodes if one is not value]
    is_add = is_call(user, aten.add.Tensor) and len(others) == 1 and others[0] in writable
    return is_add and all(_is_alike(one, value) for one in (user, *others))


def _is_alike(a: fx.Node, b: fx.Node) -> bool:
    return bool(spec(a)) and spec(a)[1:] == spec(b)[1:] and same(spec(a).shape, spec(b).shape)


def _quantized(
    graph: Graph, value: Any, scale: Any, dtype: torch.dtype, at: fx.Node, offset: Any = None
) -> fx.Node:
    inverse = graph.add(at, aten.reciprocal.default, scale, gives=spec(scale))
    return _rounded(graph, value, inverse, dtype, offset, at)


def _rounded(
    graph: Graph, value: Any, inverse: Any, dtype: torch.dtype, offset: Any, at: fx.Node
) -> fx.Node:
    gives = CodeSpec(spec(value).shape, dtype, spec(value).device)
    codes = graph.add(at, markers.quantize, value, inverse, dtype, offset, gives=gives)
    set_origin(codes, value)
    return codes


def _add_from_codes(
    graph: Graph, add: Any, value: Any, codes: Any, scale: Any, offset: Any = None
) -> None:
    own = spec(value)
    node = graph.add(add, markers.dequantize, codes, scale, own.dtype, offset, gives=own)
    node.meta["is_inlined"] = True
    add.replace_input_with(value, node)
    if add.args[0] is node and not add.kwargs:  # one order, and so one build
        add.args = add.args[::-1]


def _quantize_before_moving(graph: Graph, codes: Any, writable: set[fx.Node]) -> None:
    """Pool, enlarge or join codes, in place of the wider values that they stand for."""
    moved, inverse, dtype, offset = codes.args
    if not (is_call(moved, *_MOVES) and moved in writable and len(moved.users) == 1):
        return
    parts = list(filter(spec, moved.all_input_nodes))
    if not all(_is_whole_runs(one, moved) for one in parts):
        return
    for part in parts:
        _move_before(inverse, part)
        new = _rounded(graph, part, inverse, dtype, offset, part.next)
        moved.replace_input_with(part, new)
        _quantize_before_moving(graph, new, writable)
    moved.meta = {**moved.meta, "spec": spec(codes)}
    graph.forward(codes, moved)


def _is_whole_runs(part: Any, moved: Any) -> bool:
    """Whether launches could write it in place, if it is a part of a `cat`."""
    is_aligned = spec(part).shape[1] % RUN_BYTES == 0 and spec(part)[1:] == spec(moved)[1:]
    return is_aligned or not is_call(moved, aten.cat)


def _quantize_shortcut(graph: Graph, add: Any) -> None:
    """Of two layers that are added, one is stored first. If the total is soon rounded anyway, it
    stores its sums as codes. Its scales and biases, which may differ widely between channels, are
    applied when those are read."""
    branches = {one: _layer_before(one) for one in add.all_input_nodes if _is_alike(one, add)}
    if len(branches) != 2 or not all(branches.values()) or not _ends_as_codes(add):
        return
    value = max(sorted(branches), key=lambda one: is_like_a_shortcut(branches[one]))
    layer, dtype = branches[value], _encoding(branches[value]).dtype
    if not _is_ranged(layer):
        return
    call, own, at = Convolution(*layer.args), spec(value), value.next
    channels = own.shape[1]
    factor = graph.add(
        layer, markers.sums_to_codes, call.sum_range, dtype, channels, gives=spec(call.scale)
    )
    undone = call.input_offset and graph.add(
        layer, markers.undone_offset, call.weight, call.input_offset, factor, gives=spec(factor)
    )
    layer.args = tuple(call._replace(scale=factor, bias=undone))
    codes = _quantized(graph, layer, call.input_scale, dtype, at)

    affine = value.args[1:] if value is not layer else ()
    scales = call.input_scale, call.scale, call.bias, undone
    both = graph.add(at, markers.codes_to_results, factor, scales, affine, own.rank)
    vector = Spec((channels, *[1] * (own.rank - 2)), torch.float32, own.device)
    scale, offset = (graph.add(at, aten.select.int, both, 0, i, gives=vector) for i in (0, 1))
    _add_from_codes(graph, add, value, codes, scale, offset)


def _ends_as_codes(value: fx.Node) -> bool:
    waiting = {value}
    while waiting:
        waiting.remove(first := min(waiting))
        if not is_elementwise(first):
            return False
        waiting.update(user for user in first.users if not is_call(user, markers.quantize))
    return True


def _layer_before(value: Any) -> Any:
    """The 8-bit layer that gives `value`, but for a batch norm, if neither has another use."""
    layer = value.args[0] if is_call(value, markers.batch_norm) else value
    return layer if is_quantized(layer) and len(layer.users) == len(value.users) == 1 else None
