"""Dividing a graph into groups, each of which one launch computes.

A group grows along its members' users, in the graph's order, and stops at the first that it cannot
take. So it can run where its last member stood: its operands come before that, and its users after.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from cutlass_conv.generator.arch import WARP
from cutlass_conv.kernels.pointwise.routes import MOST_RUNS
from cutlass_conv.nn.fusion.engine import markers
from cutlass_conv.nn.fusion.engine.graph import CodeSpec, Graph, aten, is_call, same, spec
from cutlass_conv.nn.fusion.engine.lowering import (
    Lowering,
    is_elementwise,
    is_inlined,
    sums_channels,
)
from cutlass_conv.nn.fusion.engine.markers import Convolution
from cutlass_conv.nn.fusion.engine.neighbours import next_to_convolutions
from cutlass_conv.nn.fusion.engine.placing import is_aligned
from cutlass_conv.nn.fusion.report import Obstacle
from cutlass_conv.ops.operator import DTYPES
from cutlass_conv.ops.steps import MOST_OPERANDS
from cutlass_conv.problem import leaves_gaps

_MOST_MEMBERS = 48


@dataclass(eq=False)
class Group:
    """`source` is the first member if it convolves or samples, and else an input of the group."""

    source: Any
    members: list[Any]

    @property
    def convolves(self) -> bool:
        return self.members[0] is self.source and is_call(self.source, markers.convolution)

    @property
    def outputs(self) -> list[Any]:
        inside = set(self.members)
        return [node for node in self.members if not inside.issuperset(node.users)]


def find_groups(graph: Graph) -> list[Group]:
    """Nodes that are left out get the reason as `meta["why"]`."""
    finder = _Finder(graph)
    # Of two convolutions that are added, the later one takes the add, unless it is a shortcut.
    convolutions = list(graph.nodes(markers.convolution))[::-1]
    for node in sorted(convolutions, key=is_like_a_shortcut):
        finder.add(finder.grown(Group(node, [node])))
    for node in graph.nodes():
        if node not in finder.taken:
            finder.start_pass(node)
    return finder.groups


def is_pointwise_convolution(node: Any) -> bool:
    call = Convolution(*node.args)
    is_dense = call.groups == 1 and not call.transposed and call.partial is None
    has_one_tap = math.prod(spec(call.weight).shape[2:]) == 1
    return is_dense and has_one_tap and not any((*call.padding, *call.output_padding))


def is_like_a_shortcut(node: Any) -> tuple[bool, int]:
    is_pointwise = is_pointwise_convolution(node)
    return is_pointwise, is_pointwise * math.prod(Convolution(*node.args).stride)


def has_unreached_pixels(node: Any) -> bool:
    """Whether no tap of a transposed convolution meets some pixels, which then get no epilogue."""
    call = Convolution(*node.args)
    axes = zip(spec(call.weight).shape[2:], call.stride, call.dilation, strict=True)
    return call.transposed and any(leaves_gaps(*axis) for axis in axes)


def _stored_inputs(node: fx.Node) -> Iterator[fx.Node]:
    for one in node.all_input_nodes:
        yield from _stored_inputs(one) if is_inlined(one) else [one]


def _is_quantized(group: Group) -> bool:
    return Convolution(*group.source.args).is_quantized


def _touches_codes(node: fx.Node) -> bool:
    return any(isinstance(spec(one), CodeSpec) for one in (node, *_stored_inputs(node)))


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self.place = {node: i for i, node in enumerate(graph.fx.nodes)}
        self.near = next_to_convolutions(graph)
        for node in self.near:
            node.meta["is_near"] = True
        self.groups: list[Group] = []
        self.taken: set[fx.Node] = set()

    def add(self, group: Group) -> None:
        self.groups.append(group)
        self.taken.update(group.members)

    def start_pass(self, node: Any) -> None:
        samples = is_call(node, *markers.SAMPLING)
        if is_inlined(node):
            return
        if node not in self.near or not (samples or is_elementwise(node) or sums_channels(node)):
            return
        if same(spec(node).shape, spec(node).per_image):
            node.meta.setdefault("why", Obstacle.SMALL)
            return
        shape = spec(node.args[0] if sums_channels(node) else node).shape
        whole = [one for one in _stored_inputs(node) if spec(one) and spec(one).dtype in DTYPES]
        whole = [one for one in whole if same(spec(one).shape, shape)]
        if not (samples or whole):
            node.meta.setdefault("why", Obstacle.BROADCAST)
            return
        group = self.grown(Group(node, [node]) if samples else Group(whole[0], []), node)
        is_worth_it = len(group.members) > 1 or any(
            is_call(one, *markers.NORMS, *markers.SAMPLING, markers.quantize)
            or any(map(is_inlined, one.all_input_nodes))
            or any(is_call(user, aten.cat) and is_aligned(user) for user in one.users)
            for one in group.members
        )
        if is_worth_it:
            self.add(group)
        elif node.meta.get("why") in (None, Obstacle.BROADCAST):
            node.meta["why"] = Obstacle.ALONE

    def grown(self, group: Group, seed: Any = None) -> Group:
        """With as many members as one launch can take."""
        source, members = group.source, group.members
        lowering, kept = Lowering(source), len(members)
        # A pass may also take other users of its input, which need not wait for it.
        others = [
            user for user in source.users if not members and self.place[user] >= self.place[seed]
        ]
        first = source.users if members else dict.fromkeys([seed, *others])
        queue = [(self.place[user], user) for user in first]
        heapq.heapify(queue)
        is_convolution = bool(members) and group.convolves
        while queue:
            _, node = heapq.heappop(queue)
            if node in members:
                continue
            is_user = node is seed or any(one in members for one in node.all_input_nodes)
            why = self._obstacle(group, node, is_convolution) or (
                None if is_user else Lowering(source).take(node)
            )
            if why and not is_user:
                continue
            why = why or lowering.take(node)
            if not why and (
                len(lowering.operands) > MOST_OPERANDS or len(members) >= _MOST_MEMBERS
            ):
                why = Obstacle.TOO_MANY
            if why:
                node.meta["why"] = why
                break
            members.append(node)
            if why := self._why_not_last(group, is_convolution):
                node.meta["why"] = why
            else:
                kept = len(members)
            for user in node.users:
                heapq.heappush(queue, (self.place[user], user))
        return Group(source, members[:kept])

    def _obstacle(self, group: Group, node: Any, is_convolution: bool) -> Obstacle | None:
        own = spec(group.source)
        if node in self.taken or is_inlined(node):
            return Obstacle.TAKEN
        if is_convolution and has_unreached_pixels(group.source):
            return Obstacle.UNREACHED_PIXELS
        if not (is_elementwise(node) or sums_channels(node)) or not spec(node):
            return Obstacle.UNKNOWN_FUNCTION
        if is_convolution and not _is_quantized(group) and _touches_codes(node):
            return Obstacle.CODES
        if any(self._rounds(one, group) for one in node.all_input_nodes if one in group.members):
            return Obstacle.ROUNDING
        if sums_channels(node):
            if is_convolution:
                return Obstacle.SUMS_CHANNELS
            if own.shape[1] > MOST_RUNS * WARP * DTYPES[own.dtype].vector:
                return Obstacle.TOO_WIDE
            is_ours = node.args[0] is group.source or node.args[0] in group.members
            return (
                None
                if is_ours and same(spec(node.args[0]).shape, own.shape)
                else Obstacle.BROADCAST
            )
        fits = same(spec(node).shape, own.shape) or same(spec(node).shape, own.per_pixel)
        return None if fits else Obstacle.BROADCAST

    @staticmethod
    def _rounds(member: Any, group: Group) -> bool:
        """Whether it has a narrower type than the source, to which it has to be rounded."""
        ours, dtype = spec(group.source).dtype, spec(member).dtype
        return dtype not in (ours, torch.bool) and dtype.itemsize <= ours.itemsize

    @staticmethod
    def _why_not_last(group: Group, is_convolution: bool) -> Obstacle | None:
        own, outputs = spec(group.source), group.outputs
        codes = {spec(node).dtype for node in outputs if isinstance(spec(node), CodeSpec)}
        dtypes = {spec(node).dtype for node in outputs}
        dtypes = dtypes - codes | {own.dtype} if is_convolution else dtypes
        if len(dtypes) != 1 or not dtypes <= DTYPES.keys() | codes:
            return Obstacle.DTYPE
        if (own.dtype is torch.float64) != (dtypes == {torch.float64}):
            return Obstacle.DTYPE
        if len(outputs) > 2 or not all(same(spec(node).shape, own.shape) for node in outputs):
            return Obstacle.RESULTS
        is_square = len(outputs) == 2 and any(map(sums_channels, outputs[1].users))
        return Obstacle.SUMS_CHANNELS if is_square else None
