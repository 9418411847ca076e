"""Counting what a fused model really launches, and checking its answer against PyTorch's."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from cutlass_conv.nn.conversion import revert
from cutlass_conv.nn.fusion.copying import inference_copy
from cutlass_conv.nn.fusion.fusing import fuse
from cutlass_conv.nn.fusion.report import FusionReport
from cutlass_conv.ops.context import strict, trace
from cutlass_conv.planning.plan import Copy

# By the start of an aten operator's name, less any leading underscore.
_PASSES = {
    "batch norm": ("batch_norm", "native_batch_norm", "cudnn_batch_norm"),
    "convolution": ("convolution", "cudnn_convolution"),
    "copy": ("clone", "copy", "to_copy"),
}
_POINTWISE = ("add", "relu", "hardtanh", "leaky_relu", "silu", "gelu", "hardswish")


@dataclass(frozen=True)
class Audit:
    """One call of a fused model. Launches and operators are counted, not modelled."""

    report: FusionReport
    launches: tuple[str, ...]  # of our kernels
    copies: tuple[Copy, ...]
    torch_operators: Counter[str]  # what PyTorch still ran, views aside
    output: Tensor
    expected: Tensor  # the original's on PyTorch, in float64 on the CPU

    @property
    def error(self) -> float:
        """The largest difference, relative to the largest expected value."""
        return (
            (self.output.double() - self.expected).abs().max() / self.expected.abs().max()
        ).item()

    @property
    def passes_left(self) -> Counter[str]:
        """PyTorch's batch norms, adds, activations, convolutions and copies."""
        found = Counter[str]()
        for name, count in self.torch_operators.items():
            kinds = [kind for kind, starts in _PASSES.items() if name.startswith(starts)]
            if kinds or name in _POINTWISE:
                found[kinds[0] if kinds else name] += count
        return found

    def __str__(self) -> str:
        left = ", ".join(f"{n} {name}" for name, n in self.passes_left.items()) or "none"
        return (
            f"Launches of ours: {len(self.launches)}. Copies: {len(self.copies)}. Batch-norm, add, "
            f"activation and copy passes left to PyTorch: {left}. Error against float64: "
            f"{self.error:.1e} of the largest output."
        )


def audit(model: nn.Module, input: Tensor) -> Audit:
    """Fuse a model of one input and one output, and call it on a GPU or inside `simulate`.

    >>> with simulate("sm_80"):  # doctest: +SKIP
    ...     print(audit(resnet50.half(), photo.half()))
    """
    fused = fuse(model, input)
    with strict(), trace() as ran, _Counting() as counting:
        output = fused(input)
    with torch.no_grad():
        reference = revert(inference_copy(model)).to("cpu", torch.float64)
        expected = reference(input.to("cpu", torch.float64))
    kernels = tuple(launch.kernel for launch in ran.launches)
    return Audit(fused.report, kernels, tuple(ran.copies), counting.seen, output.cpu(), expected)


class _Counting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen = Counter[str]()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, _: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func.namespace != "cutlass_conv" and not func.is_view and "empty" not in str(func):
            self.seen[func.overloadpacket.__name__.strip("_")] += 1
        return func(*args, **(kwargs or {}))
