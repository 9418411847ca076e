"""Replacing each group with the step that computes it."""

from __future__ import annotations

import operator
from typing import Any

from torch import fx

from cutlass_conv.nn.fusion import steps
from cutlass_conv.nn.fusion.engine import markers
from cutlass_conv.nn.fusion.engine.graph import (
    Graph,
    is_call,
    name_of,
    results_of,
    size_in_bytes,
    spec,
)
from cutlass_conv.nn.fusion.engine.grouping import (
    Group,
    has_unreached_pixels,
    is_pointwise_convolution,
)
from cutlass_conv.nn.fusion.engine.heads import Head, head_of
from cutlass_conv.nn.fusion.engine.lowering import Lowering, sums_channels
from cutlass_conv.nn.fusion.engine.markers import Convolution
from cutlass_conv.nn.fusion.engine.measuring import can_measure, measures
from cutlass_conv.nn.fusion.engine.placing import Places
from cutlass_conv.nn.fusion.packing import choose_packing
from cutlass_conv.nn.fusion.report import Obstacle
from cutlass_conv.planning.grouping import STEM_CHANNELS
from cutlass_conv.planning.request import Sampling


class Emitter:
    """Each step gets `meta["parts"]`: for each layer in it, its node and the steps that it took."""

    def __init__(self, graph: Graph, packs: bool, writes_slices: bool) -> None:
        self._graph, self._packs, self._writes_slices = graph, packs, writes_slices
        self._constants = graph.constants()
        self._heads: dict[Group, Head] = {}
        self._shortcuts: dict[Group, Group] = {}
        self._measured: set[fx.Node] = set()  # the measuring calls that epilogues have taken

    def emit(self, groups: list[Group]) -> None:
        graph = self._graph
        self._heads = {one: head_of(one, self._constants) for one in groups if one.convolves}
        self._pair_shortcuts()
        inner = set(self._shortcuts.values())
        groups = [
            one for one in groups if one not in inner and not one.source.meta.get("is_partial")
        ]
        results = {node for group in groups for node in group.outputs}
        read = {one for group in groups for node in group.members for one in node.all_input_nodes}
        self._places = Places(graph, results, read, self._writes_slices)
        ends, cats = {group.members[-1]: group for group in groups}, set(self._places.cats)
        for group in self._heads:
            for node in group.members:
                node.meta["is_result"] = True
        # Old nodes go only at the end, since groups and heads still name them.
        moved: dict[fx.Node, fx.Node] = {}
        for node in graph.nodes():
            if node in ends:
                emit = self._convolution if ends[node].convolves else self._pass
                moved |= emit(ends[node], node)
            elif node in cats:
                moved[node] = self._cat(node)
            elif is_call(node, markers.argmax_pool):
                moved |= self._argmax_pool(node)
            elif is_call(node, *markers.MEASURING) and node not in self._measured:
                given, tensors = measures(graph, self._places, node, node)
                step = graph.add(node, steps.measure, node.args[0], given)
                step.meta |= {"what": _label(node), "why": Obstacle.NOT_FROM_CONVOLUTION}
                moved |= tensors
        for old, new in moved.items():
            old.replace_all_uses_with(new)
        graph.prune()

    def _pair_shortcuts(self) -> None:
        by_result = {group.members[-1]: group for group in self._heads}
        for group, head in self._heads.items():
            other, call = by_result.get(head.residual), Convolution(*group.source.args)
            if other is None or call.transposed or call.groups > 1:
                continue
            if Convolution(*other.source.args).is_quantized:
                continue
            own = self._heads[other]
            is_plain = (
                own.is_affine and own.members == other.members and len(head.residual.users) == 1
            )
            is_alike = Convolution(*other.source.args).pins == call.pins
            is_used_once = sum(head.residual in one.all_input_nodes for one in group.members) == 1
            if is_plain and is_alike and is_used_once and is_pointwise_convolution(other.source):
                self._shortcuts[group] = other

    def _convolution(self, group: Group, at: fx.Node) -> dict[fx.Node, fx.Node]:
        head, node = self._heads[group], group.source
        call, outputs = Convolution(*node.args), group.outputs
        measured = [user for one in outputs for user in one.users if can_measure(user, one, at)]
        measured = [] if has_unreached_pixels(node) or call.is_quantized else measured[:1]
        self._measured.update(measured)
        outputs.sort(key=lambda one: bool(measured) and one is not measured[0].args[0])
        rest = group.members[len(head.members) :]
        function = _function(head.members[-1], rest, outputs)
        taken = [*node.meta.get("took", ()), *head.steps, *map(_label, rest)]
        taken += [*map(_label, measured), *["cat"] * sum(map(self._places.is_slice, outputs))]
        parts = [(node, taken, head)]

        affine, residual, shortcut = head.affine, head.residual, None
        if (other := self._shortcuts.get(group)) is not None:
            second = Convolution(*other.source.args)
            scale, bias = self._vectors(at, other.source, self._heads[other].affine)
            affine, residual = [*affine, *[("bias", bias)] * (bias is not None)], None
            shortcut = second.input, self._weight(at, second, pads=False)[0], scale, second.stride
            parts.append(
                (other.source, [*self._heads[other].steps, "shortcut"], self._heads[other])
            )
        if head.inverse_scale is not None:
            affine = [*affine, ("scale", head.inverse_scale)]
        scale, bias = self._vectors(at, node, affine)
        if call.partial is not None:
            residual = self._places.empty(at, spec(node))
            self._launch(at, call.partial, (scale, None, None, None), (residual,), Head([]))

        moved = {one: self._places.tensor_for(one, at) for one in outputs}
        moments, results = (
            measures(self._graph, self._places, measured[0], at) if measured else (None, {})
        )
        step = self._launch(
            at,
            node,
            (scale, bias, residual, shortcut),
            tuple(moved.values()),
            head,
            function,
            moments,
        )
        step.meta["parts"] = [_part(*one) for one in parts]
        return moved | results

    def _launch(
        self,
        at: fx.Node,
        node: Any,
        addends: tuple,
        outs: tuple,
        head: Head,
        function: tuple = steps.NO_FUNCTION,
        moments: Any = None,
    ) -> fx.Node:
        call = Convolution(*node.args)
        why, last = None, ((head.activation, head.slope), call.pins)
        if call.is_quantized:
            codes, scales = call.weight.args[0], (call.input_scale, *addends[:2], call.input_offset)
            given = call.input, codes, scales, outs, function, call[3:9], *last
            step = self._graph.add(at, steps.convolve_codes, *given)
            if (size := spec(call.input).dtype.itemsize) > 1:
                step.meta["quantizing_bytes"] = size_in_bytes(call.input) * (size + 1) // size
        else:
            weight, groups, diagonal, why = self._weight(at, call)
            given = addends, outs, function, moments, (*call[3:8], groups), diagonal, *last
            step = self._graph.add(at, steps.convolve, call.input, weight, *given)
        step.meta |= {"nn_module_stack": node.meta.get("nn_module_stack"), "why": why}
        return step

    def _vectors(self, at: fx.Node, node: Any, affine: list[tuple]) -> tuple[Any, Any]:
        call, channels = Convolution(*node.args), spec(node).shape[1]
        own = call.bias
        if call.scale is not None:
            own, affine = None, [("scale", call.scale), *[("bias", own)] * bool(own), *affine]
        if not affine:
            return None, own
        both = self._graph.add(at, markers.folded, call.weight, channels, own, affine)
        kinds = {step[0] for step in affine}
        exist = kinds != {"bias"}, kinds != {"scale"} or own is not None
        scale, bias = (
            self._graph.add(at, operator.getitem, both, i) if exist[i] else None for i in range(2)
        )
        return scale, bias

    def _weight(self, at: fx.Node, call: Convolution, pads: bool = True) -> tuple:
        """The weight as a kernel reads it, its groups and diagonal, and why each call copies it."""
        own = spec(call.weight)
        if not self._packs or call.weight not in self._constants:
            return call.weight, call.groups, (), Obstacle.COMPUTED if self._packs else None
        packing = choose_packing(own, call.groups)
        is_changed = packing.joined > 1 or packing.padded != packing.channels
        if not is_changed or call.transposed or not pads or (call.groups > 1 and own.rank == 5):
            is_copied = (is_changed or not packing.is_final) and not (
                call.groups == 1 and own.shape[1] <= STEM_CHANNELS
            )
            why = (
                (Obstacle.REGROUPED if call.groups > 1 else Obstacle.UNPACKED)
                if is_copied
                else None
            )
            return (
                self._graph.add(at, markers.packed, call.weight, None, gives=own),
                call.groups,
                (),
                why,
            )
        gives = own._replace(shape=(own.shape[0], packing.padded, *own.shape[2:]))
        weight = self._graph.add(at, markers.packed, call.weight, tuple(packing), gives=gives)
        diagonal = (own.shape[1], own.shape[0] // call.groups) if packing.joined > 1 else ()
        return weight, packing.groups, diagonal, None

    def _pass(self, group: Group, at: fx.Node) -> dict[fx.Node, fx.Node]:
        source, members, outputs = group.source, group.members, group.outputs
        input, window, winners = source, steps.NO_SAMPLING, None
        if source in members:
            input, ones = source.args[0], (1,) * (spec(source).rank - 2)
            window = Sampling.MAXIMUM.value, *source.args[1:5]
            if is_call(source, markers.upsample):
                window = Sampling.NEAREST.value, ones, source.args[1], (0,) * len(ones), ones
            elif is_call(source, markers.unpool):
                window, winners = (Sampling.UNPOOL.value, *source.args[3:]), source.args[1]
        function = _function(source, [node for node in members if node is not source], outputs)
        moved = {one: self._places.tensor_for(one, at) for one in outputs}
        step = self._graph.add(
            at, steps.evaluate, input, tuple(moved.values()), function, window, winners
        )
        what = ", ".join(dict.fromkeys(map(_label, members)))
        step.meta |= {
            "what": what,
            "why": _why_a_pass(group),
            "nn_module_stack": members[0].meta.get("nn_module_stack"),
        }
        return moved

    def _argmax_pool(self, node: Any) -> dict[fx.Node, fx.Node]:
        results = results_of(node)
        outs = tuple(self._places.empty(node, spec(next(iter(results.values())))) for _ in range(2))
        window = Sampling.ARGMAX.value, *node.args[2:]
        step = self._graph.add(node, steps.evaluate, node.args[0], outs, steps.NO_FUNCTION, window)
        step.meta |= {"what": "max pool", "why": Obstacle.SAMPLES}
        return {old: outs[i] for i, old in results.items()}

    def _cat(self, cat: Any) -> fx.Node:
        for part, place in self._places.missing(cat):
            step = self._graph.add(cat, steps.evaluate, part, (place,))
            step.meta |= {"what": "cat", "why": Obstacle.ELSEWHERE}
        return self._places.buffer(cat, cat)


def _function(source: fx.Node, members: list[Any], outputs: list[Any]) -> tuple:
    lowering = Lowering(source)
    for node in members:
        obstacle = lowering.take(node)
        assert obstacle is None, obstacle
    return lowering.text(outputs), tuple(lowering.operands), tuple(lowering.constants)


def _part(node: Any, taken: list[str], head: Head) -> dict[str, Any]:
    return {
        "stack": node.meta.get("nn_module_stack"),
        "steps": tuple(taken),
        "call": node.meta["traced"],
        "affine": head.affine,
    }


def _label(node: fx.Node) -> str:
    names = {"to_copy": "cast", "prelu_kernel": "prelu", "linalg_vector_norm": "norm"}
    names |= {"norm_moments": "moments", "threshold_backward": "relu_backward"}
    name = names.get(name_of(node), name_of(node))
    is_worded = is_call(node, *markers.ALL) or name.endswith("_backward")
    return name.replace("_", " ") if is_worded else name


def _why_a_pass(group: Group) -> Obstacle:
    if any(is_call(one, markers.moment) for node in group.members for one in node.all_input_nodes):
        return Obstacle.AWAITS_MOMENTS
    if group.source in group.members:
        return Obstacle.SAMPLES
    if any(map(sums_channels, group.members)):
        return Obstacle.SUMS_CHANNELS
    if why := group.members[0].meta.get("why"):
        return why
    return Obstacle.OTHER_USER if "is_result" in group.source.meta else Obstacle.NO_CONVOLUTION
