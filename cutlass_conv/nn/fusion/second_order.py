"""Gradients of gradients through a fused training step, as a gradient penalty takes them.

AOTAutograd's backward pass has no derivative. So one that is asked to `create_graph` runs the
captured code again, unfused, and gives that run's gradients in place of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import get_device_states, set_device_states

from cutlass_conv.nn.fusion.engine.graph import arguments, aten, is_call, name_of

_DEVICES = "cpu", "cuda"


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
        own = (i for i, one in enumerate(outputs) if getattr(one, "grad_fn", None) is node)
        self._outputs = {outputs[i].output_nr: i for i in own}
        self._edges = node.next_functions
        node.register_hook(self)

    def __call__(self, fused: tuple, gradients: tuple) -> tuple | None:
        try:
            return self._gradients(fused, gradients) if torch.is_grad_enabled() else None
        finally:
            if not torch._C._autograd._get_current_graph_task_keep_graph():
                self._inputs = []

    def _current_versions(self) -> list[int]:
        inputs = (t for i, t in enumerate(self._inputs) if i not in self._effects.written)
        return [t._version for t in inputs if isinstance(t, Tensor) and not t.is_inference()]

    def _gradients(self, fused: tuple, gradients: tuple) -> tuple:
        given = {i: one for i, one in enumerate(gradients) if one is not None}
        is_changed = self._versions != self._current_versions()
        if is_changed or any(one is None for one in self._inputs) or given.keys() - self._outputs:
            raise RuntimeError(
                "create_graph=True cannot go through this compiled graph, since an input of it "
                "was changed in place, or its results are views of each other: run it uncompiled"
            )
        # Views, since one input may have been computed from another.
        inputs, wanted = list(self._inputs), {}
        for i, one in enumerate(inputs):
            if i in self._effects.written:
                inputs[i] = one.clone()
            elif isinstance(one, Tensor) and one.requires_grad:
                inputs[i] = wanted[get_gradient_edge(one)[:2]] = one.view_as(one)
        outputs = self._run(inputs)
        found = torch.autograd.grad(
            [outputs[self._outputs[i]] for i in given],
            list(wanted.values()),
            list(given.values()),
            create_graph=True,
            materialize_grads=True,
        )
        by_edge = dict(zip(wanted, found, strict=True))
        pairs = zip(fused, self._edges, strict=True)
        return tuple(old if old is None else by_edge[edge] for old, edge in pairs)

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
