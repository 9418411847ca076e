"""Convolutions in one spelling, and the padding and upsampling before them that they take over."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from cutlass_conv.nn.fusion import steps
from cutlass_conv.nn.fusion.engine import markers
from cutlass_conv.nn.fusion.engine.graph import (
    Graph,
    arguments,
    aten,
    is_call,
    is_image,
    number,
    results_of,
    spec,
)
from cutlass_conv.nn.fusion.engine.markers import Convolution
from cutlass_conv.ops.context import pins_of
from cutlass_conv.ops.convolution import BACKWARD, FORWARD
from cutlass_conv.ops.operator import OPERATORS
from cutlass_conv.quant.inference.convolution import INT8_FP8, OFFSET, RANGED

_MOST_GROWTH = 4  # of a filter that takes over an upsampling


def unify(graph: Graph) -> None:
    for node in graph.nodes(aten.convolution.default, FORWARD):
        input, weight, bias, *rest = node.args
        if settings := _settings(graph, node, (input, weight, node), rest[:6]):
            graph.replace(node, markers.convolution, *Convolution(input, weight, bias, *settings))
    for node in graph.nodes(aten.convolution_backward.default, BACKWARD):
        gradient, input, weight, *rest = node.args
        *geometry, mask = rest[:7] if node.target is BACKWARD else rest[1:]
        if settings := _settings(graph, node, (input, weight, gradient), geometry):
            *geometry, pins = settings
            node.target = markers.convolution_backward
            node.args = gradient, input, weight, *geometry, tuple(mask), pins


def unify_quantized(graph: Graph) -> None:
    for node in graph.nodes(INT8_FP8, OFFSET, RANGED):
        call = OPERATORS[node.target].named(*node.args)
        is_ours = is_image(node) and is_image(call.input) and spec(node).dtype is not torch.float64
        if not (is_ours and graph.knows(math.prod(spec(node).shape))):
            continue
        own, rank = spec(call.codes), spec(node).rank
        if call.input_scale.op != "placeholder" or not all(type(n) is int for n in own.shape):
            continue
        order = 0, rank - 1, *range(1, rank - 1)
        gives = own._replace(shape=tuple(own.shape[axis] for axis in order))
        weight = graph.add(node, aten.permute.default, call.codes, order, gives=gives)
        stride, padding, dilation, extra = map(tuple, call[-8:-4])
        pins = ",".join(sorted(pins_of(call.target)))
        settings = stride, padding, dilation, False, extra, call.groups, pins
        marker = Convolution(call.input, weight, call.bias, *settings)._replace(
            scale=call.weight_scale, input_scale=call.input_scale, dtype=spec(node).dtype
        )
        if node.target is not INT8_FP8:
            marker = marker._replace(input_offset=call.input_offset)
        if node.target is RANGED:
            marker = marker._replace(sum_range=call.sum_range, ranged_at=call.ranged_at)
        graph.replace(node, markers.convolution, *marker)


def _settings(graph: Graph, node: Any, tensors: tuple, geometry: list[Any]) -> tuple | None:
    """The geometry and the pins, if the engine can take a call with this X, weight and Y."""
    stride, padding, dilation, transposed, extra, groups = geometry
    if not all(map(is_image, tensors)):
        return None
    is_ours, weight, y = node.target in (FORWARD, BACKWARD), *map(spec, tensors[1:])
    extra = extra if is_ours or transposed else [0]
    stride, padding, dilation, extra = (
        tuple(one) * ((y.rank - 2) // len(one)) for one in (stride, padding, dilation, extra)
    )
    fixed = *weight.shape, *stride, *dilation, groups
    if not (all(type(n) is int and n > 0 for n in fixed) and graph.knows(math.prod(y.shape))):
        return None
    pins = ",".join(sorted(pins_of(node.args[-1]))) if is_ours else ""
    return stride, padding, dilation, transposed, extra, groups, pins


def split_backward(graph: Graph) -> None:
    """An input's gradient is a convolution like any other, transposed unless its layer is."""
    for node in graph.nodes(markers.convolution_backward):
        gradient, input, weight, stride, padding, dilation, transposed, extra = node.args[:8]
        groups, _, pins = node.args[8:]
        results, sides = results_of(node), spec(input).shape[2:]
        taps, outs = spec(weight).shape[2:], spec(gradient).shape[2:]
        if transposed:
            is_mirrored = all(type(e) is int and e < s for e, s in zip(extra, stride, strict=True))
            left = [0] * len(sides)
        else:
            is_mirrored = not any(extra) and graph.knows(math.prod(sides))
            axes = zip(sides, outs, taps, stride, map(number, padding), dilation, strict=True)
            left = [n + 2 * p - (out - 1) * s - d * (k - 1) - 1 for n, out, k, s, p, d in axes]
        if is_mirrored and 0 in results:
            geometry = stride, padding, dilation, not transposed, graph.size(left), groups
            call = Convolution(gradient, weight, None, *geometry, pins)
            graph.replace(results.pop(0), markers.convolution, *call)
        node.update_arg(9, tuple(i in results for i in range(3)))
    graph.prune()


def found_in(graph: Graph) -> bool:
    return any(True for _ in graph.nodes(markers.convolution))


def take_over_inputs(graph: Graph, is_frozen: bool) -> None:
    constants = graph.constants() if is_frozen else set()
    for node in graph.nodes(markers.convolution):
        if node.args[1] in constants:
            _take_weight_norm(graph, node)
        node.meta |= {"took": (), "traced": Convolution(*node.args)}
        while Convolution(*node.args).input_offset is None and _take_padding(graph, node):
            node.meta["took"] = ("padding",)
        if len(node.args[0].users) == 1 and not Convolution(*node.args).is_quantized:
            _take_upsampling(graph, node)
    graph.prune()


def _take_weight_norm(graph: Graph, node: Any) -> None:
    """The kernel reads the model's own tensor and its epilogue scales, so no product is kept."""
    call = Convolution(*node.args)
    if call.transposed or not is_call(call.weight, operator.getitem) or call.weight.args[1]:
        return
    if not is_call(norm := call.weight.args[0], aten._weight_norm_interface):
        return
    direction, magnitude, axis = arguments(norm).values()
    direction = direction.args[0] if is_call(direction, steps.restride) else direction
    if axis == 0 and spec(direction).dtype is spec(call.weight).dtype:
        scale = graph.add(node, markers.weight_norm_scale, direction, magnitude)
        node.args = tuple(call._replace(weight=direction, scale=scale))


def _take_padding(graph: Graph, node: Any) -> bool:
    call = Convolution(*node.args)
    if call.transposed or not is_call(call.input, aten.constant_pad_nd):
        return False
    given, axes = arguments(call.input), len(call.stride)
    sides = [*map(number, given["pad"]), *[0] * 2 * axes]
    is_border = all(statically_known_true(side >= 0) and graph.knows(side) for side in sides)
    is_border = is_border and all(statically_known_true(side == 0) for side in sides[2 * axes :])
    source = given["self"]
    has_pixels = spec(source) and all(statically_known_true(n > 0) for n in spec(source).shape[2:])
    if given["value"] != 0 or not (is_border and has_pixels):
        return False
    before, after = sides[2 * axes - 2 :: -2], sides[2 * axes - 1 :: -2]
    padding = [number(old) + new for old, new in zip(call.padding, before, strict=True)]
    extra = [number(e) + b - a for e, a, b in zip(call.output_padding, before, after, strict=True)]
    pad = call.input
    node.args = tuple(
        call._replace(input=source, padding=graph.size(padding), output_padding=graph.size(extra))
    )
    if not pad.users:
        graph.fx.erase_node(pad)
    return True


def _take_upsampling(graph: Graph, node: Any) -> None:
    """Of the whole input, or of the first or last part of a `cat` along the channels."""
    call = Convolution(*node.args)
    if (direct := _transposed(graph, node, call)) is not None:
        node.args = tuple(direct)
        node.meta["took"] += ("upsampling",)
        return
    if not is_call(call.input, aten.cat) or call.input.args[1] != 1 or call.groups > 1:
        return
    parts, channels = call.input.args[0], spec(call.input).shape[1]
    if (
        call.transposed
        or len(parts) != 2
        or not all(map(is_image, parts))
        or any(spec(one)[1:] != spec(node)[1:] for one in parts)
    ):
        return
    edges = 0, spec(parts[0]).shape[1], channels
    for i in range(2):
        width = edges[i + 1] - edges[i]
        # The partial sums are written and read, which must cost less than the upsampled tensor.
        if _factors(call._replace(input=parts[i])) is None or width < spec(node).shape[1]:
            continue
        own, other = (
            _some_channels(graph, node, call.weight, *edges[j : j + 2]) for j in (i, 1 - i)
        )
        first = _transposed(graph, node, call._replace(input=parts[i], weight=own, bias=None))
        assert first is not None
        partial = graph.add(node, markers.convolution, *first, gives=spec(node))
        partial.meta["is_partial"] = True
        node.args = tuple(call._replace(input=parts[1 - i], weight=other, partial=partial))
        node.meta["took"] += ("upsampling", "cat")
        return


def _some_channels(graph: Graph, at: Any, weight: Any, start: int, end: int) -> Any:
    k, _, *taps = spec(weight).shape
    gives = spec(weight)._replace(shape=(k, end - start, *taps))
    return graph.add(at, aten.slice.Tensor, weight, 1, start, end, gives=gives)


def _factors(call: Convolution) -> Any:
    """Those of the input's upsampling, if a transposed convolution can stand for the two."""
    if not is_call(call.input, markers.upsample) or len(call.input.users) != 1:
        return None
    factors, taps = call.input.args[1], spec(call.weight).shape[2:]
    if call.transposed or {*call.stride, *call.dilation, call.groups} != {1}:
        return None
    for f, k, pad, extra in zip(factors, taps, call.padding, call.output_padding, strict=True):
        if type(pad) is not int or type(extra) is not int or pad >= k or not 0 <= extra < f:
            return None
    grown = math.prod(k + f - 1 for k, f in zip(taps, factors, strict=True))
    return factors if grown <= _MOST_GROWTH * math.prod(taps) else None


def _transposed(graph: Graph, node: Any, call: Convolution) -> Convolution | None:
    if (factors := _factors(call)) is None:
        return None
    k, c, *taps = spec(call.weight).shape
    grown = (n + f - 1 for n, f in zip(taps, factors, strict=True))
    gives = spec(call.weight)._replace(shape=(c, k, *grown))
    return call._replace(
        input=call.input.args[0],
        weight=graph.add(node, markers.over_upsampling, call.weight, factors, gives=gives),
        stride=factors,
        padding=tuple(n - 1 - pad for n, pad in zip(taps, call.padding, strict=True)),
        transposed=True,
    )
