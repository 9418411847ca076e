"""From a call that measures a tensor to a step's arguments, and the tensors that it writes."""

from __future__ import annotations

from typing import Any

from torch import fx

from cutlass_conv.nn.fusion.engine import markers
from cutlass_conv.nn.fusion.engine.graph import Graph, Spec, aten, is_call, results_of, spec
from cutlass_conv.nn.fusion.engine.placing import Places
from cutlass_conv.nn.fusion.runtime import wide_type
from cutlass_conv.ops.steps.statistics import Measures


def can_measure(call: Any, measured: fx.Node, at: fx.Node) -> bool:
    """Whether `call` measures that tensor, and a launch that stands at `at` has all else for it."""
    if not is_call(call, *markers.MEASURING) or call.args[0] is not measured:
        return False
    others = (one for one in call.args[1:] if isinstance(one, fx.Node))
    return all(one < at and one is not measured for one in others)


def measures(graph: Graph, places: Places, call: Any, at: fx.Node) -> tuple[tuple, dict]:
    """The fields of `Measures`, and the tensor that stands for each of the call's results."""

    def empty(own: Spec) -> fx.Node:
        return places.empty(at, own, channels_last=False)

    if is_call(call, markers.moments):
        both = empty(spec(call))
        return tuple(Measures(both, moment_groups=call.args[1])), {call: both}
    results, source = results_of(call), spec(call.args[0])
    if is_call(call, markers.gradient_sums):
        _, groups, input, mean, rstd, gain = call.args
        tensors = {i: empty(spec(results[i])) for i in results.keys() - {0}}
        tensors[0] = empty(spec(mean)._replace(shape=(2, *spec(mean).shape[:2])))
        gradients = tensors.get(1), tensors.get(2)
        given = Measures(tensors[0], None, None, *gradients, input, mean, rstd, gain, groups)
    else:
        _, groups, is_batch, eps, *running, momentum = call.args
        shape = 2, 1 if is_batch else source.shape[0], source.shape[1]
        tensors = {0: empty(Spec(shape, wide_type(source.dtype), source.device))}
        for i, old in enumerate(running if results.keys() - {0} else (), 1):
            tensors[i] = _to_update(graph, at, old, results.get(i))
        settings = {"moment_groups": groups, "eps": eps, "momentum": momentum}
        given = Measures(tensors[0], tensors.get(1), tensors.get(2), **settings)
    return tuple(given), {old: tensors[i] for i, old in results.items()}


def _to_update(graph: Graph, at: fx.Node, old: Any, new: Any) -> fx.Node:
    """The layer's own buffer, if all that is done with the new value is to put it there."""
    users = list(new.users) if new else []
    is_put_back = len(users) == 1 and is_call(users[0], aten.copy_) and users[0].args == (old, new)
    if is_put_back and len(old.users) == 2 and not users[0].users:
        graph.fx.erase_node(users[0])
        return old
    return graph.add(at, aten.clone.default, old, gives=spec(old))
