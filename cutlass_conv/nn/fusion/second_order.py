"""Gradients of gradients through a fused training step, as a gradient penalty takes them.

AOTAutograd's backward pass has no derivative. So one that is asked to `create_graph` runs the
captured code again, unfused, and gives that run's gradients in place of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, fx
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import get_device_states, set_device_states

from cutlass_conv.nn.fusion.engine.graph import arguments, aten, is_call, name_of

_DEVICES = "cpu", "cuda"
_MOST_ERROR = 0.1  # of a step's gradients, by their norm


@dataclass(frozen=True)
class Effects:
    """What it takes to run a step again. Inputs are given by their places."""

    written: Collection[int]
    remembered: Collection[int]  # those of `written` whose old values decide the results
    is_random: bool

    @classmethod
    def of(cls, joint: fx.GraphModule, written: Collection[int]) -> Effects:
        inputs = joint.graph.find_nodes(op="placeholder")
        remembered = [i for i in written if not all(map(_only_updates, inputs[i].users))]
        tags = (getattr(node.target, "tags", ()) for node in joint.graph.nodes)
        return cls(written, remembered, any(torch.Tag.nondeterministic_seeded in t for t in tags))


def _only_updates(user: Any) -> bool:
    """Whether it reads a buffer just to change it, as a batch norm in training does."""
    if is_call(user, aten.add):
        return all(is_call(one, aten.copy_) for one in user.users)
    if name_of(user).startswith("native_batch_norm"):
        return any(arguments(user).get(key) for key in ("train", "training"))
    return is_call(user, aten.copy_)


def differentiable_twice(
    compiled: Callable[..., Any], unfused: Callable[..., Any], effects: Effects
) -> Callable[..., Any]:
    def call(*inputs: Any) -> Any:
        rerun, first = _Rerun(unfused, effects, inputs), torch.autograd._get_sequence_nr()
        outputs = compiled(*inputs)
        tensors = (t for one in outputs if isinstance(one, Tensor) for t in (one, one._base))
        for node in (t.grad_fn for t in tensors if t is not None and t.grad_fn is not None):
            if node.name() == "CompiledFunctionBackward" and node._sequence_nr() >= first:
                rerun.follow(node, outputs)
                break
        return outputs

    return call


class _Rerun:
    """One call, until its backward pass. It must not hold the node, whose hook holds it."""

    def __init__(self, unfused: Callable[..., Any], effects: Effects, inputs: tuple) -> None:
        self._unfused, self._effects, self._inputs = unfused, effects, list(inputs)
        for i in effects.remembered:
            self._inputs[i] = None if inputs[i].requires_grad else inputs[i].clone()
        self._versions = self._current_versions()
        self._autocast = [
            (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
            for device in _DEVICES
        ]
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        self._random = None
        if effects.is_random and not is_capturing:
            self._random = torch.get_rng_state(), *get_device_states(*inputs)

    def follow(self, node: Any, outputs: Sequence[Any]) -> None:
        # By the node's output: its place among the results, and whether that is a view of it.
        self._outputs: dict[int, tuple[int, bool]] = {}
        for is_view in (True, False):
            for i, one in enumerate(outputs):
                own = getattr(one, "_base", None) if is_view else one
                if own is not None and getattr(own, "grad_fn", None) is node:
                    self._outputs[own.output_nr] = i, is_view
        self._edges = node.next_functions
        node.register_prehook(self._before)
        node.register_hook(self._after)

    def _before(self, gradients: tuple) -> tuple | None:
        """AOTAutograd cannot give a gradient that has a history the strides that it wants."""
        if not torch.is_grad_enabled():
            return None
        self._given = {i: one for i, one in enumerate(gradients) if one is not None}
        return tuple(one if one is None else one.detach() for one in gradients)

    def _after(self, fused: tuple, _: tuple) -> tuple | None:
        try:
            return self._gradients(fused, self._given) if torch.is_grad_enabled() else None
        finally:
            self._given = {}
            if not torch._C._autograd._get_current_graph_task_keep_graph():
                self._inputs = []

    def _current_versions(self) -> list[int]:
        inputs = (t for i, t in enumerate(self._inputs) if i not in self._effects.written)
        return [t._version for t in inputs if isinstance(t, Tensor) and not t.is_inference()]

    def _gradients(self, fused: tuple, given: dict[int, Tensor]) -> tuple:
        is_changed = self._versions != self._current_versions()
        if is_changed or any(one is None for one in self._inputs) or given.keys() - self._outputs:
            _refuse("an input of it is changed in place")
        # Views, since one input may have been computed from another.
        inputs, wanted = list(self._inputs), {}
        for i, one in enumerate(inputs):
            if i in self._effects.written:
                inputs[i] = one.clone()
            elif isinstance(one, Tensor) and one.requires_grad:
                inputs[i] = wanted[get_gradient_edge(one)[:2]] = one.view_as(one)
        results = self._run(inputs)
        places = (self._outputs[i] for i in given)
        outputs = [results[i]._base if is_view else results[i] for i, is_view in places]
        if [getattr(t, "shape", None) for t in outputs] != [t.shape for t in given.values()]:
            _refuse("its results are views of each other")
        found = torch.autograd.grad(
            outputs,
            list(wanted.values()),
            list(given.values()),
            create_graph=True,
            materialize_grads=True,
        )
        by_edge = dict(zip(wanted, found, strict=True))
        pairs = list(zip(fused, self._edges, strict=True))
        again = tuple(old if old is None else by_edge.get(edge, old) for old, edge in pairs)
        if self._effects.is_random and _differ(again, fused):
            _refuse("it draws other random numbers when it is run again")
        return again

    def _run(self, inputs: list[Any]) -> Any:
        with ExitStack() as stack:
            for device, dtype, is_on in self._autocast:
                stack.enter_context(torch.autocast(device, dtype, is_on))
            if self._random:
                on_cpu, gpus, states = self._random
                stack.enter_context(torch.random.fork_rng(gpus))
                torch.set_rng_state(on_cpu)
                set_device_states(gpus, states)
            return self._unfused(*inputs)


@torch.no_grad()
def _differ(first: tuple, second: tuple) -> bool:
    """By more than rounding explains."""
    pairs = [(a.float(), b.float()) for a, b in zip(first, second, strict=True) if a is not None]
    distance, size = (
        sum(t.square().sum().item() for t in each)
        for each in ((a - b for a, b in pairs), (b for _, b in pairs))
    )
    return distance > _MOST_ERROR**2 * size


def _refuse(reason: str) -> NoReturn:
    raise RuntimeError(
        f"create_graph=True cannot go through this fused graph, since {reason}: compile it with "
        "options={'fuse_training': False}"
    )
