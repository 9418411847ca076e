"""Building every kernel that a model needs, side by side, ahead of its first call."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cutlass_conv.devices.base import Device
from cutlass_conv.generator.spec import KernelSpec
from cutlass_conv.ops.operator import Operator
from cutlass_conv.planning.binding import load_kernels
from cutlass_conv.tools.borrowing import borrowed, usable
from cutlass_conv.tools.watching import Site, Watcher, check_runnable, device_of, nothing_ran

# The loss is unknown, and it sets the strides of the first gradient. These cover the usual ones.
_SEEDS = (
    torch.zeros_like,
    lambda output: output.new_zeros(output.shape),
    lambda output: output.new_zeros(()).expand(output.shape),
)


def warmup(model: nn.Module, *inputs: Any) -> tuple[str, ...]:
    """Build and load the kernels for `model(*inputs)`, in parallel, and return their names.

    With gradients on, those of the backward pass are included. The model is left unchanged.

    >>> with torch.no_grad():  # doctest: +SKIP
    ...     warmup(model, x)
    """
    model = usable(model, "warmup")
    check_runnable(model, inputs, "warmup")
    with borrowed(model, inputs) as stand_ins:
        collector = _Collector(model)
        collector.run(stand_ins, _SEEDS)
    if not collector.needed and not collector.conversion.converted:
        raise nothing_ran(model, "warmup", ())
    for device, specs in collector.needed.items():
        load_kernels(device, specs)
    return tuple(sorted({spec.name for specs in collector.needed.values() for spec in specs}))


class _Collector(Watcher):
    """Convolutions give zeros. All else really runs, so layouts and autocast are the real ones."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.needed: dict[Device, list[KernelSpec]] = defaultdict(list)

    def on_operator(self, site: Site, operator: Operator, args: tuple) -> Sequence[Tensor]:
        device = device_of(args[0], args[-1])
        if not isinstance(plan := operator.plan(device.info, *args), str):
            self.needed[device] += plan.kernels
        return [output.zero_() for output in operator.outputs(args[0].device, *args)]
