"""Building every kernel that a model needs, side by side, ahead of its first call."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cutlass_conv.devices.base import Device
from cutlass_conv.dispatch.binding import load_kernels
from cutlass_conv.generator.spec import KernelSpec
from cutlass_conv.nn.conversion import layer_label
from cutlass_conv.nn.model_call import Keywords, ModelCall
from cutlass_conv.nn.preserving import preserving_state
from cutlass_conv.ops.operator import Call, Operator
from cutlass_conv.tools.inspecting.interception import (
    NOT_A_LAYER,
    Interceptor,
    Site,
    check_runnable,
    device_of,
    nothing_ran,
    zeros_for,
)

# The loss is unknown, and it sets the strides of the first gradient. These cover the usual ones.
_SEEDS = (
    torch.zeros_like,
    lambda output: output.new_zeros(output.shape),
    lambda output: output.new_zeros(()).expand(output.shape),
)


def warmup(
    model: nn.Module, *inputs: Any, kwargs: Keywords = None, method: str | None = None
) -> tuple[str, ...]:
    """Build and load the kernels for `model(*inputs)`, in parallel, and return their names.

    With gradients on, those of the backward pass are included. The model is left unchanged.
    `kwargs` are keyword inputs, and `method` names a method to call in place of `forward`.

    >>> with torch.no_grad():  # doctest: +SKIP
    ...     warmup(model, x)
    """
    call = ModelCall.checked("warmup", model, inputs, kwargs, method)
    check_runnable(call, "warmup")
    with preserving_state(call) as stand_ins:
        collector = _Collector(call.model)
        collector.run(stand_ins, _SEEDS)
    if not collector.needed and not collector.conversion.converted:
        raise nothing_ran(model, "warmup", ())
    if passed := collector.passed:
        warnings.warn(
            f"warmup saw {', '.join(passed)} call PyTorch's function itself. To put that on our "
            "kernels, run warmup and the model inside cutlass_conv.intercept().",
            stacklevel=2,
        )
    for device, specs in collector.needed.items():
        load_kernels(device, specs)
    return tuple(sorted({spec.name for specs in collector.needed.values() for spec in specs}))


class _Collector(Interceptor):
    """Convolutions give zeros. All else really runs, so layouts and autocast are the real ones."""

    sees_compiled = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.needed: dict[Device, list[KernelSpec]] = defaultdict(list)
        self.passed: dict[str, None] = {}  # the modules whose convolutions `convert` cannot reach

    def on_fallback(self, site: Site, reason: str, args: tuple, result: Any) -> None:
        if reason == NOT_A_LAYER and site.layer not in self.conversion.ops:
            self.passed[layer_label(site.layer)] = None

    def on_operator(self, site: Site, operator: Operator, call: Call) -> Sequence[Tensor]:
        device = device_of(call.input, call.target)
        if not isinstance(plan := operator.plan(device.info, *call), str):
            self.needed[device] += plan.kernels
        return zeros_for(operator, call)
