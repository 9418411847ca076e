"""Intercepting each convolution of a model's run, forward and backward, with its layer."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from cutlass_conv.devices.base import Device
from cutlass_conv.errors import UnsupportedError
from cutlass_conv.nn.conversion import conversion_report, layer_label
from cutlass_conv.nn.fusion.model import is_captured
from cutlass_conv.nn.fusion.running import running_layer
from cutlass_conv.nn.fusion.watching import has_our_backend, watching
from cutlass_conv.nn.model_call import ModelCall, has_group_offloading, tensors_in
from cutlass_conv.nn.preserving import preserving_gradients
from cutlass_conv.ops.context import NO_DEVICE, binding_for, observe_ops, trace
from cutlass_conv.ops.convolution import FORWARD
from cutlass_conv.ops.operator import CUDNN_WON, OPERATORS, Call, Operator, as_result
from cutlass_conv.ops.subclasses import Function

_ATEN = torch.ops.aten
TORCH_CONVOLUTIONS = {
    _ATEN.convolution.default,
    _ATEN._convolution.default,
    _ATEN.convolution_backward.default,
}
NOT_A_LAYER = "it calls PyTorch's function itself: run the model inside cutlass_conv.intercept()"


@dataclass(frozen=True)
class Site:
    """One convolution in a run. `call` counts those of the same layer, from 0."""

    layer: str
    call: int
    backward: bool = False

    def __str__(self) -> str:
        return layer_label(self.layer) + (f" (call {self.call + 1})" if self.call else "")


def device_of(tensor: Tensor, target: str = "") -> Device:
    if (binding := binding_for(tensor, target)) is None:
        raise UnsupportedError(NO_DEVICE)
    return binding.device


def check_runnable(call: ModelCall, tool: str, needs_kernels: bool = True) -> None:
    """Raise unless `tool` can run the model on real tensors."""
    if any(map(has_group_offloading, call.model.modules())):
        raise ValueError(f"the model's weights are offloaded by group: call {tool} before that")
    tensors = call.tensors
    if any(tensor.is_meta for tensor in tensors):
        raise ValueError(f"{tool} needs real tensors, not meta ones, which only explain takes")
    if needs_kernels and not any(binding_for(tensor) for tensor in tensors):
        raise UnsupportedError(f"{tool} has no kernels to work with. {NO_DEVICE}")


def nothing_ran(model: nn.Module, tool: str, reasons: Iterable[str]) -> Exception:
    reasons = list(reasons)
    if not conversion_report(model).converted and not any(CUDNN_WON in r for r in reasons):
        return ValueError(
            f"{tool} found no converted layer: call cutlass_conv.convert(model) first, or "
            "use cutlass_conv.intercept() if the model calls F.conv* itself"
        )
    why = "; ".join(dict.fromkeys(reasons)) or "no converted layer was called"
    return UnsupportedError(f"{tool} saw no layer run on our kernels: {why}")


def zeros_for(operator: Operator, call: Call) -> Sequence[Tensor]:
    """The call's results, if all that it writes were zeros."""
    outputs = operator.outputs(call.input.device, call)
    for tensor in operator.written(call, outputs):
        tensor.zero_()
    return outputs


class Interceptor(TorchDispatchMode):
    """Calls a subclass's `on_*` methods for our operators, fallbacks, user ops and all else."""

    # Whether a module that is compiled with our backend runs fused. If not, it runs as it was.
    sees_compiled = False

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.conversion = conversion_report(model)
        self._thread = _ThreadState()
        self.call_counts = Counter[str]()
        # Forward's sites, by the autograd node that was made for each. Its sequence number would
        # not do: each thread counts its own, and CUDA recomputes checkpoints on another thread.
        self._sites: dict[Any, Site] = {}
        self._users: dict[int, tuple[str, Tensor]] = {}  # of each weight, which is kept for its id
        self._reasons: dict[str, str] = dict(self.conversion.skipped)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """So Dynamo still captures a fused module, and this mode sees its graphs run."""
        return True

    def on_operator(self, site: Site, operator: Operator, call: Call) -> Sequence[Tensor]:
        raise NotImplementedError

    def on_fallback(self, site: Site, reason: str, args: tuple, result: Any) -> None:
        """`args` are those of `aten::convolution`, or of its backward."""

    def on_user_op(self, site: Site, op: Function, function: Function, args: tuple) -> Tensor:
        """A layer calls the `op` that `convert` gave it in place of `function`."""
        return op(*args)

    def on_other(self, func: Any, args: tuple, kwargs: dict) -> Any:
        return func(*args, **kwargs)

    def run(self, call: ModelCall, seeds: Sequence[Callable[[Tensor], Tensor]]) -> bool:
        """Call the model, and go backward once for each way of making an output's gradient.

        Returns whether there was anything to go backward from.
        """
        # Dynamo would capture hooks inside a fused module, whose steps say their layers anyway.
        captured = [one for one in self.model.modules() if is_captured(one)]
        captured += filter(has_our_backend, self.model.modules() if self.sees_compiled else ())
        inside = {part for one in captured for part in one.modules() if part is not one}
        with ExitStack() as stack:
            for name, module in self.model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule) and module not in inside:
                    self._follow(name, module, stack)
            # This collects the copies and fallbacks that are noted before an operator is reached.
            self.notes = stack.enter_context(trace())
            stack.enter_context(observe_ops(lambda *given: self.on_user_op(self._site(), *given)))
            stack.enter_context(watching(self.model) if self.sees_compiled else nullcontext())
            stack.enter_context(self)
            outputs = [t for t in tensors_in(call.run()) if t.requires_grad]
            self._note_node()
            stack.enter_context(preserving_gradients(outputs))
            for seed in seeds if outputs else ():
                grads = [seed(output) for output in outputs]
                torch.autograd.backward(outputs, grads, retain_graph=True)
        return bool(outputs)

    def _follow(self, name: str, module: nn.Module, stack: ExitStack) -> None:
        def leave(*_: object) -> None:
            self._thread.running.pop()

        def enter(*_: object) -> None:
            self._thread.running.append(name)
            self.notes.fallbacks.clear()  # they were another layer's

        stack.enter_context(module.register_forward_pre_hook(enter, prepend=True))
        stack.enter_context(module.register_forward_hook(leave, always_call=True))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        self._note_node()
        if func in OPERATORS:
            call = OPERATORS[func].named(*args)
            site = self._site(call.weight if func is FORWARD else None)
            result = as_result(self.on_operator(site, OPERATORS[func], call))
        elif func in TORCH_CONVOLUTIONS:
            is_backward = func is _ATEN.convolution_backward.default
            _, weight, *_ = (None, None) if is_backward else args
            site, result = self._site(weight), self.on_other(func, args, kwargs or {})
            # A fallback is noted once, before its forward pass, so the reason has to be kept.
            self._reasons.update((site.layer, noted) for noted in self.notes.fallbacks)
            reason = self._reasons.get(site.layer, NOT_A_LAYER)
            site = replace(site, backward=is_backward)
            self.on_fallback(site, reason, args, result)
        else:
            return self.on_other(func, args, kwargs or {})
        if not site.backward and isinstance(result, Tensor):
            self._thread.latest = result, site
        self.notes.copies.clear()
        self.notes.fallbacks.clear()
        return result

    @property
    def layer(self) -> str:
        """The module whose code is running."""
        return ".".join(filter(None, (self._thread.running[-1], running_layer())))

    def _note_node(self) -> None:
        """Map the last result's `grad_fn` to its site. It is set only after dispatch returns."""
        if (latest := self._thread.latest) is not None and latest[0].grad_fn is not None:
            self._sites[latest[0].grad_fn], self._thread.latest = latest[1], None

    def _site(self, weight: Tensor | None = None) -> Site:
        """The site of the current call. `weight` is given for a plain forward convolution."""
        node, running = torch._C._current_autograd_node(), self._thread.running
        # Checkpointing reruns forward convolutions during backward, and each counts as a new call.
        # One made outside any module is attributed to the layer that last used its weight.
        layer, is_backward = self.layer, node is not None and len(running) == 1
        if is_backward and id(weight) in self._users:
            layer, is_backward = self._users[id(weight)][0], False
        elif is_backward and (site := self._sites.get(node)):
            return replace(site, backward=True)
        elif isinstance(weight, nn.Parameter):
            self._users[id(weight)] = layer, weight
        self.call_counts[layer] += 1
        return Site(layer, self.call_counts[layer] - 1, is_backward)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.running = [""]  # the modules that have been entered
        self.latest: tuple[Tensor, Site] | None = None  # a result whose node is not yet known
