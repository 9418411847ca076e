"""Norms that have a backward pass or a batch's statistics, as measuring and pointwise steps."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
from torch import fx

from cutlass_conv.nn.fusion.engine import markers
from cutlass_conv.nn.fusion.engine.graph import (
    Graph,
    Spec,
    arguments,
    aten,
    base_of,
    is_backward,
    is_call,
    results_of,
    same,
    spec,
)
from cutlass_conv.nn.fusion.engine.lowering import is_elementwise
from cutlass_conv.nn.fusion.engine.neighbours import next_to_convolutions
from cutlass_conv.nn.fusion.engine.norms import per_channel
from cutlass_conv.nn.fusion.engine.simplifying import widened_from
from cutlass_conv.nn.fusion.runtime import wide_type
from cutlass_conv.ops.operator import DTYPES

_BATCH = aten._native_batch_norm_legit_functional.default, aten._native_batch_norm_legit.no_stats
_FROZEN, _GROUP = aten._native_batch_norm_legit_no_training.default, aten.native_group_norm.default
_BACKWARD = aten.native_batch_norm_backward.default, aten.native_group_norm_backward.default


class _Norm(NamedTuple):
    node: Any
    given: dict[str, Any]
    results: dict[int, Any]  # the output, the mean and rstd, and the new running statistics
    backward: Any  # or None

    @property
    def groups(self) -> int:
        return self.given.get("group", spec(self.given["input"]).shape[1])

    @property
    def needs_sums(self) -> bool:
        return self.node.target is not _FROZEN or bool(results_of(self.backward).keys() - {0})


def decompose(graph: Graph) -> None:
    near = next_to_convolutions(graph)
    calls = (node for node in graph.nodes() if node.op == "call_function")
    start = next(filter(is_backward, calls), None)
    # All the small operands of the backward pass are made here, so that any launch can take them.
    anchor = start and graph.add(start, _nothing)
    for node in graph.nodes(*_BATCH, _FROZEN, _GROUP):
        if (norm := _found(node, anchor is not None)) is not None and norm.results[0] in near:
            output, both = _forward(graph, norm)
            if norm.backward:
                _backward(graph, norm, output, both, anchor)
    if anchor:
        graph.fx.erase_node(anchor)
    graph.prune()
    for node in graph.nodes(aten.add.Tensor):
        _inline_second_norm(node)


def _nothing() -> None:
    pass


def _found(node: Any, is_joint: bool) -> _Norm | None:
    """The norm with its backward pass, if the steps can take both."""
    given, results = arguments(node), results_of(node)
    users = {user for i in (1, 2) if i in results for user in results[i].users}
    backward = next(iter(users), None)
    if len(users) > 1 or 0 not in results or not spec(given["input"]):
        return None
    if backward and not (is_joint and is_call(backward, *_BACKWARD)):
        return None
    if node.target in _BATCH and not given["training"]:
        return None
    if node.target not in _BATCH and not backward:
        return None  # `norms` has it
    if not all(type(given.get(key, 1)) in (int, float) for key in ("eps", "momentum", "group")):
        return None
    gradients = [one for i, one in results_of(backward).items() if i] if backward else []
    kinds = [given["weight"], *gradients], [given.get("running_mean"), given.get("running_var")]
    is_double = spec(given["input"]).dtype is torch.float64
    for vectors in ([one for one in kind if one is not None] for kind in kinds):
        dtypes = {spec(one) and spec(one).dtype for one in vectors}
        if len(dtypes) > 1 or any(
            t not in DTYPES or is_double != (t is torch.float64) for t in dtypes
        ):
            return None
        if not all("val" in one.meta and one.meta["val"].is_contiguous() for one in vectors):
            return None
    return _Norm(node, given, results, backward)


def _item(graph: Graph, at: fx.Node, call: fx.Node, index: int, gives: Spec) -> Any:
    return graph.add(at, operator.getitem, call, index, gives=gives)


def _pair(graph: Graph, at: fx.Node, both: fx.Node, rank: int) -> list[Any]:
    own = spec(both)
    gives = own._replace(shape=(*own.shape[1:], *[1] * (rank - 2)))
    return [graph.add(at, markers.moment, both, which, rank, gives=gives) for which in range(2)]


def _forward(graph: Graph, norm: _Norm) -> tuple[Any, Any]:
    """Returns the output, and the mean and rstd."""
    at, given, own = norm.node, norm.given, spec(norm.results[0])
    is_batch, source = at.target is not _GROUP, widened_from(given["input"])
    shape = 2, 1 if is_batch else own.shape[0], own.shape[1]
    gives, eps = Spec(shape, wide_type(own.dtype), own.device), float(given["eps"])
    running = given.get("running_mean"), given.get("running_var")
    if at.target is _FROZEN:
        both = graph.add(at, markers.frozen_moments, *running, eps, gives.dtype, gives=gives)
    else:
        settings = norm.groups, is_batch, eps, *running, float(given.get("momentum", 0))
        call = graph.add(at, markers.norm_moments, source, *settings)
        both = _item(graph, at, call, 0, gives)
        for i in norm.results.keys() & {3, 4}:
            new = _item(graph, at, call, i - 2, spec(running[i - 3]))
            # PyTorch computes them in fp32, and casts them back to a narrower buffer's type.
            for user in list(norm.results[i].users):
                if is_call(user, aten._to_copy) and spec(user) == spec(new):
                    graph.forward(user, new)
            graph.forward(norm.results[i], _cast(graph, at, new, spec(norm.results[i]).dtype))
        # Checkpointing would otherwise need the running statistics as they were.
        for one in (call, *call.users):
            one.meta.pop("recompute", None)
    vectors = (per_channel(graph, at, given[name], own.rank) for name in ("weight", "bias"))
    operands = *_pair(graph, at, both, own.rank), *vectors
    output = graph.replace(norm.results[0], markers.normalize, given["input"], *operands)
    if norm.backward and (members := own.shape[1] // norm.groups) > 1:
        fewer = gives._replace(shape=(*shape[:2], norm.groups))
        both = graph.add(at, markers.of_groups, both, members, gives=fewer)
    return output, both


def _backward(graph: Graph, norm: _Norm, output: Any, both: Any, anchor: Any) -> None:
    at, given, own = norm.backward, norm.given, spec(output)
    results, is_frozen = results_of(at), norm.node.target is _FROZEN
    if (members := own.shape[1] // norm.groups) > 1:
        gives = spec(both)._replace(shape=(*spec(both).shape[:2], own.shape[1]))
        both = graph.add(anchor, markers.of_channels, both, members, gives=gives)
    mean, rstd = _pair(graph, anchor, both, own.rank)
    gain, bias = (per_channel(graph, anchor, given[name], own.rank) for name in ("weight", "bias"))
    gradient, input = at.args[0], widened_from(given["input"])
    if norm.needs_sums and not _is_changed(given["bias"]):
        _recompute(graph, output, input, (mean, rstd, gain, bias))

    if spec(gradient).dtype is not spec(input).dtype and _was_as_narrow(gradient, input):
        gradient = _cast(graph, at, gradient, spec(input).dtype)
    input, through_moments = _cast(graph, at, input, spec(gradient).dtype), ()
    # A frozen norm's input gradient needs no sums, and so can be in the epilogue before them.
    dx = results.pop(0, None)
    if is_frozen and dx:
        graph.forward(dx, _input_gradient(graph, at, dx, gradient, rstd, gain, ()))
    if norm.needs_sums:
        settings = norm.groups, input, mean, rstd, given["weight"]
        sums = graph.add(at, markers.gradient_sums, gradient, *settings)
        for i, old in results.items():
            graph.forward(old, _item(graph, at, sums, i, spec(old)))
        slopes = _pair(graph, at, _item(graph, at, sums, 0, spec(both)), own.rank)
        through_moments = input, mean, *slopes
    if not is_frozen and dx:
        graph.forward(dx, _input_gradient(graph, at, dx, gradient, rstd, gain, through_moments))


def _input_gradient(graph: Graph, at: fx.Node, old: fx.Node, *operands: Any) -> Any:
    return graph.add(at, markers.normalize_backward, *operands, spec(old).dtype, gives=spec(old))


def _cast(graph: Graph, at: fx.Node, value: Any, dtype: torch.dtype) -> Any:
    if spec(value).dtype is dtype:
        return value
    cast = graph.add(at, aten._to_copy.default, value, gives=spec(value)._replace(dtype=dtype))
    cast.kwargs = {"dtype": dtype}
    return cast


def _was_as_narrow(gradient: Any, input: Any) -> bool:
    """Under autocast a norm runs in fp32. Its gradient may be rounded if it was just widened."""
    while is_elementwise(gradient) and is_backward(gradient) and spec(gradient.args[0]):
        gradient = gradient.args[0]
        if spec(gradient).dtype is spec(input).dtype:
            return True
    return False


def _is_changed(value: Any) -> bool:
    """Whether it is an input that the graph writes to."""
    return value is not None and any(is_call(user, aten.copy_) for user in base_of(value).users)


def _recompute(graph: Graph, output: Any, input: Any, operands: tuple) -> None:
    """An activation's gradient works out the norm's output again, which then need not be saved."""
    uses = [(user, output) for user in output.users]
    for relu in (user for user in output.users if is_call(user, aten.relu)):
        masks = (user for user in relu.users if is_call(user, aten.threshold_backward))
        uses += [(user, relu) for user in masks if user.args[1:] == (relu, 0)]
    for user, old in uses:
        if is_backward(user) and is_elementwise(user) and same(spec(user).shape, spec(old).shape):
            widened = _cast(graph, user, input, spec(output).dtype)
            again = graph.add(user, markers.normalize, widened, *operands, gives=spec(output))
            for one in {widened, again} - {input}:
                one.meta["is_inlined"] = True
            user.replace_input_with(old, again)


def _inline_second_norm(add: Any) -> None:
    """Where a block's shortcut has a norm too, one pass then does both."""
    norms = [one for one in add.all_input_nodes if is_call(one, markers.normalize)]
    if len(norms) == 2 and len((later := max(norms)).users) == 1:
        is_frozen = is_call(later.args[1].args[0], markers.frozen_moments)
        if not is_frozen and same(spec(later).shape, spec(add).shape):
            later.meta["is_inlined"] = True
